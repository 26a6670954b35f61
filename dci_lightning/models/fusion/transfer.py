"""Initialization from a checkpoint that was trained on other data, with other answers."""

from typing import Any

import torch
from torch import Tensor

from dci_lightning.data.answers import UNKNOWN_INDEX
from dci_lightning.models.fusion.lexicon import Lexicon

# With the classifier, layers with one output row for each answer.
ANSWER_LAYERS = (
    "model.network.decoder.1.",
    "model.network.intervention.answer.",
    "objective.consistency.causal_head.2.",
    "objective.consistency.raw_head.2.",
    "objective.conditions.exclusion.",
)
# State that describes the previous data, and is derived again from the new data.
DATA_SPECIFIC_STATE = (
    "model.temperature",
    "model.readout.",
    "model.image_novelty.",
    "model.question_novelty.",
    "model.network.visual_dictionary.",
    "model.network.textual_dictionary.",
    "model.network.intervention.contexts.",
    "model.network.intervention.gates",
    "model.network.intervention.strengths",
)


def select_transferred_weights(
    lexicon: Lexicon, config: dict[str, Any], weights: dict[str, Tensor], state: dict[str, Tensor]
) -> dict[str, Tensor]:
    """An answer or term that both have keeps its rows."""
    saved = Lexicon.from_config(config)
    # By the prefixes of their keys, the saved row of each row of the layers that depend on the lexicon.
    saved_rows: dict[tuple[str, ...], list[int]] = {}
    if lexicon.answer_terms is None:
        saved_rows[ANSWER_LAYERS] = [saved.answers.get_index(text) for text in lexicon.answers.texts]
    for prefix, terms, saved_terms in (
        ("model.network.question_terms.", lexicon.question_terms, saved.question_terms),
        ("model.network.decoder.terms.", lexicon.answer_terms, saved.answer_terms),
    ):
        if terms is not None and saved_terms is not None:
            saved_rows[prefix,] = [saved_terms.indices.get(term, UNKNOWN_INDEX) for term in terms.indices]
    for key in state.keys() & weights.keys():
        if (
            rows := next((rows for prefixes, rows in saved_rows.items() if key.startswith(prefixes)), None)
        ) is not None:
            indices = torch.tensor(rows, dtype=torch.long)
            state[key][: len(rows)][indices != UNKNOWN_INDEX] = weights[key][indices[indices != UNKNOWN_INDEX]]
        elif key.startswith("model.network.image_order."):
            state[key][: len(weights[key])] = weights[key][: len(state[key])]
        elif not key.startswith(DATA_SPECIFIC_STATE):
            state[key] = weights[key]
    return state
