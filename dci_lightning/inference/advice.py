"""What a model was trained on, and what a user can change after it abstains."""

from difflib import get_close_matches

from dci_lightning.data.patients import select_common_keys
from dci_lightning.data.wording import NEGATIONS, QUESTION_WORDS
from dci_lightning.models.base import VQAModel

TOPIC_COUNT = 20
SPELLING_SIMILARITY = 0.75
# By a phrase of `Answer.reason`.
ADVICE = {
    "not trained on the word": "Replace or remove each unknown word.",
    "the negation": "Ask whether the finding is present, without a negation.",
    "the question's options": "Ask about each option in a yes/no question of its own.",
    "image(s) for each question": "Upload as many images as the model was trained on.",
    "The image ": "Use an image of the training data's modality and anatomy. Rewording does not change this check.",
    "question is unlike": "Ask one full question, worded like the training questions.",
    "question are unlike": "Ask one full question, worded like the training questions.",
}


def list_topics(model: VQAModel) -> list[str]:
    """Return the most frequent content words of the training questions."""
    return (_list_common_words(model) or [*filter(None, model.concepts)])[:TOPIC_COUNT]


def suggest_changes(model: VQAModel, question: str, reason: str) -> list[str]:
    suggestions = [advice for phrase, advice in ADVICE.items() if phrase in reason]
    vocabulary, known_words = model.summary.vocabulary, _list_common_words(model)
    for word in vocabulary.find_unknown_words(question) if vocabulary else []:
        if matches := get_close_matches(word, known_words, cutoff=SPELLING_SIMILARITY):
            suggestions.append(f"Known words that are spelled like {word!r}: {', '.join(matches)}.")
    return suggestions


def _list_common_words(model: VQAModel) -> list[str]:
    """The page may be shared, so it shows no word from few patients."""
    counts = model.summary.vocabulary.words if model.summary.vocabulary else {}
    return sorted(select_common_keys(counts) - NEGATIONS - QUESTION_WORDS, key=lambda word: (-counts[word], word))
