"""Removal of few patients' words from an export. A removed entry keeps its index, so the weights keep their shapes."""

import json
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict
from typing import Any

from torch import Tensor

from dci_lightning.data.patients import count_patients, select_common_keys
from dci_lightning.data.records import Record
from dci_lightning.data.vocabulary import QuestionVocabulary
from dci_lightning.data.words import extract_question_terms
from dci_lightning.models.base.summary import TrainingSummary
from dci_lightning.models.causal.concepts import extract_concepts, remove_rare_concepts
from dci_lightning.models.encoders.tokenization import SPECIAL_TOKENS, split_word_tokens
from dci_lightning.models.fusion.terms import extract_answer_terms

# No question has such a term or token, as both are split at punctuation.
PLACEHOLDER = "[removed {}]"


def remove_rare_texts(config: dict[str, Any], weights: dict[str, Tensor], training: Sequence[Record] | None) -> None:
    """Without `training`, only the texts that the checkpoint itself shows to be common are kept."""
    summary = TrainingSummary.from_dict(config["summary"])
    if training is not None:
        summary = TrainingSummary.from_training(training)
    # Before format 3, the examples were counted by image.
    has_valid_examples = summary.vocabulary is not None or not config["provenance"]["stages"][-1].get("has_patients")
    examples = summary.example_questions if has_valid_examples else []
    vocabulary = summary.vocabulary and summary.vocabulary.remove_rare_entries()

    def find_common_terms(extract_terms: Callable[[str], Iterable[str]]) -> set[str]:
        if training is not None:
            counts = count_patients(training, lambda r: {t for x in (r.question, *r.choices) for t in extract_terms(x)})
            return select_common_keys(counts)
        words = vocabulary.words if vocabulary else {}
        return {term for text in examples for term in extract_terms(text)} | set(words)

    remove_rare_concepts(
        config,
        find_common_terms(extract_concepts),
        weights["model.network.textual_dictionary.entries"],
        weights["model.network.text_projection.pooled_normalizer.mean"],
    )
    if "question_terms" in config:
        config["question_terms"] = _rename_terms(config["question_terms"], find_common_terms(extract_question_terms))
    if "answer_terms" in config:
        terms = {term for answer in config["answers"] for term in extract_answer_terms(answer)}
        terms |= (words := find_common_terms(extract_question_terms) | find_common_terms(extract_answer_terms))
        config["answer_terms"] = _rename_terms(config["answer_terms"], terms | {f"={word}" for word in words})
    tokenizer = json.loads(serialized) if (serialized := str(config["text"].get("tokenizer"))).startswith("{") else {}
    # A pretrained tokenizer has subwords. One with whole words was trained on the questions.
    if tokenizer.get("model", {}).get("type") == "WordLevel":
        tokens = find_common_terms(split_word_tokens) | set(SPECIAL_TOKENS)
        tokenizer["model"]["vocab"] = {
            token if token in tokens else PLACEHOLDER.format(index): index
            for token, index in tokenizer["model"]["vocab"].items()
        }
        config["text"]["tokenizer"] = json.dumps(tokenizer)
        # The encoder can no longer read the other words, so the model must abstain on them.
        vocabulary = vocabulary or QuestionVocabulary(dict.fromkeys(sorted(tokens - set(SPECIAL_TOKENS)), 0), {}, {})
    config["summary"] |= {"example_questions": examples, "vocabulary": vocabulary and asdict(vocabulary)}


def _rename_terms(term_weights: dict[str, float], common_terms: set[str]) -> dict[str, float]:
    return dict(
        (term, weight) if term in common_terms else (PLACEHOLDER.format(index), 1.0)
        for index, (term, weight) in enumerate(term_weights.items())
    )
