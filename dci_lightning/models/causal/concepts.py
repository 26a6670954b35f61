"""The medical concepts that D_t is built from."""

import re
from collections import Counter
from collections.abc import Iterable
from importlib.resources import files
from typing import Any

from torch import Tensor

from dci_lightning.settings import NetworkSettings
from dci_lightning.utils.errors import require

_LINES = files(__package__).joinpath("stop_words.txt").read_text(encoding="utf-8").splitlines()
STOP_WORDS = frozenset(word for line in _LINES if not line.startswith("#") for word in line.split())
# Chinese has no spaces, so its stop words are what separates one concept from the next.
_CHINESE_STOP_WORD_PATTERN = re.compile(
    "|".join(sorted((w for w in STOP_WORDS if not w.isascii()), key=lambda w: (-len(w), w)))
)
_WORD_PATTERN = re.compile(r"[^\W\d_][^\W_]*(?:-[^\W_]+)*")


def extract_content_words(question: str) -> set[str]:
    return set(_WORD_PATTERN.findall(_CHINESE_STOP_WORD_PATTERN.sub(" ", question.casefold()))) - STOP_WORDS


def find_frequent_concepts(questions: Iterable[str], limit: int) -> list[str]:
    """The `limit` content words with the highest document frequency, with a plural counted under its singular."""
    word_sets = list(map(extract_content_words, questions))
    vocabulary = set().union(*word_sets)
    counts: Counter[str] = Counter()
    for words in word_sets:
        counts.update({w[:-1] if w.endswith("s") and w[:-1] in vocabulary else w for w in words})
    concepts = (word for word in counts if len(word) > 1 or not word.isascii())
    return sorted(concepts, key=lambda word: (-counts[word], word))[:limit]


def select_concepts(questions: Iterable[str], settings: NetworkSettings) -> list[str]:
    if not settings.backdoor or settings.textual_dictionary == "none":
        return []
    concepts = find_frequent_concepts(questions, settings.concepts)
    require(concepts, "The training questions name no concept. Set --model.network.textual_dictionary none.")
    return concepts


def extract_concepts(question: str) -> set[str]:
    """A plural counts for its singular too."""
    return {form for word in extract_content_words(question) for form in (word, word.removesuffix("s"))}


def remove_rare_concepts(config: dict[str, Any], common_concepts: set[str], entries: Tensor, default: Tensor) -> None:
    """Edit `config` and `entries` in place. An entry is an embedding, from which its text can be found."""
    is_rare = [concept not in common_concepts for concept in config["concepts"]]
    config["concepts"] = [concept if concept in common_concepts else "" for concept in config["concepts"]]
    if any(is_rare) and config["settings"]["network"]["textual_dictionary"] == "data":
        kept = entries[[not rare for rare in is_rare]]
        entries[is_rare] = kept.mean(0) if len(kept) else default
