"""The last step of a yes/no answer: a blend of the network's log-odds with a linear probe's, and an operating point."""

import zlib
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor, nn

from dci_lightning.data.words import extract_question_terms

TERM_BUCKET_COUNT = 2048
INTERPOLATION_RIDGE = 1e-3


@lru_cache(2**16)
def _hash_terms(question: str) -> list[int]:
    terms = extract_question_terms(question)
    # The last term is the whole question, which separates any two.
    return [zlib.crc32(term.encode()) % TERM_BUCKET_COUNT for term in (*terms, " ".join(terms))]


def vectorize_questions(questions: Sequence[str]) -> Tensor:
    """Unit vectors of hashed terms, so that a model stores no question."""
    vectors, buckets = torch.zeros(len(questions), TERM_BUCKET_COUNT), [*map(_hash_terms, questions)]
    vectors[[row for row, terms in enumerate(buckets) for _ in terms], [b for terms in buckets for b in terms]] = 1
    return nn.functional.normalize(vectors)


def interpolate_questions(questions: Sequence[str], values: Tensor) -> Tensor:
    """Return the smallest linear map of `vectorize_questions` that gives `values` (n, *) for `questions`."""
    vectors = vectorize_questions(questions).to(values.device)
    ridge = INTERPOLATION_RIDGE * torch.eye(len(vectors), device=values.device)
    return vectors.T @ torch.linalg.solve(vectors @ vectors.T + ridge, values.float())


class YesNoReadout(nn.Module):
    """Its tensors are empty until they are fitted, and it then has no effect.

    Attributes:
        image_weights: Map an image's descriptor and a constant (dim + 1) to r scores.
        question_weights: Map a question's vector to the coefficients (r) of those scores in the probe's log-odds.
        blend: The coefficients of the network's and the probe's log-odds.
        offsets: Map a question's vector to the log-odds of its finding's operating point.
    """

    image_weights: Tensor
    question_weights: Tensor
    blend: Tensor
    offsets: Tensor

    def __init__(self) -> None:
        super().__init__()
        for name in ("image_weights", "question_weights", "blend", "offsets"):
            self.register_buffer(name, torch.empty(0))
        self.register_load_state_dict_pre_hook(YesNoReadout._take_stored_shapes)

    def _take_stored_shapes(self, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
        for name, tensor in list(self.named_buffers()):
            self.set_tensors(**{name: state.get(prefix + name, tensor)})

    @torch.inference_mode(False)
    def set_tensors(self, **tensors: Tensor) -> None:
        for name, tensor in tensors.items():
            setattr(self, name, tensor.detach().to(self.blend.device, torch.float32).clone().contiguous())

    @property
    def has_probe(self) -> bool:
        return len(self.image_weights) > 0

    def score_images(self, descriptors: Tensor) -> Tensor:
        """The weights, or the descriptors, lack the last columns if their questions each have one image."""
        dim = min(descriptors.shape[1], len(self.image_weights) - 1)
        return descriptors[:, :dim] @ self.image_weights[:dim] + self.image_weights[-1]

    def stack_margins(self, margins: Tensor, image_scores: Tensor | None, questions: Sequence[str]) -> Tensor:
        """Return the log-odds (B, 2) of the network, which are `margins`, and of the probe."""
        if image_scores is None:
            return torch.stack([margins, torch.zeros_like(margins)], 1)
        coefficients = vectorize_questions(questions).to(margins.device) @ self.question_weights
        return torch.stack([margins, (coefficients * image_scores).sum(1)], 1)

    def forward(self, margins: Tensor, image_scores: Tensor | None, questions: Sequence[str]) -> Tensor:
        margins = self.stack_margins(margins, image_scores, questions) @ self.blend
        if len(self.offsets):
            return margins + vectorize_questions(questions).to(margins.device) @ self.offsets
        return margins
