"""The model's inputs. Each distinct image and question text is stored, and encoded, once."""

from collections.abc import Sequence
from typing import NamedTuple, Self

from torch import Tensor

from dci_lightning.data.records import Record
from dci_lightning.models.encoders.output import EncoderOutput
from dci_lightning.models.fusion.terms import TermVectors

# A frozen encoder's cached output, or the input of the trainable part: uint8 pixels (I, H, W, 3) or cached hidden
# states (I, *, token_dim). A pair of encoders that are not frozen takes a list of two such inputs.
ImageInputs = EncoderOutput | Tensor | list[Tensor]


class CandidateInputs(NamedTuple):
    """What the text decoder needs beyond the A training answers. Each question has K slots for other candidates."""

    slots: TermVectors  # (B, K, T)
    slot_mask: Tensor  # (B, K), false on unused slots
    has_choices: Tensor  # (B,), true where only the slots are candidates
    named_columns: Tensor  # (B, 2, M): the question's mentions and options among the A + K columns, padded with A + K


class LexicalInputs(NamedTuple):
    """What is read from each question's text without an encoder. A field is None if the model has no use for it."""

    question_terms: TermVectors | None = None  # (B, T)
    candidates: CandidateInputs | None = None


class ModelInputs(NamedTuple):
    images: ImageInputs
    questions: Tensor | EncoderOutput  # token ids (Q, L), cached hidden states (Q, L, token_dim) or a cached output
    question_mask: Tensor  # (Q, L), false on padding
    image_indices: Tensor  # (B,) indices into `images`, or into `image_groups` if it is set
    question_indices: Tensor  # (B,) indices into `questions`
    max_questions_per_image: int
    query_indices: Tensor  # (B,) indices into a flattened (I, max_questions_per_image) table of attention queries
    lexical: LexicalInputs
    image_groups: Tensor | None = None  # (G, N) indices into `images`, padded with -1; None for a one-image model

    @classmethod
    def create(
        cls,
        images: ImageInputs,
        questions: Tensor | EncoderOutput,
        question_mask: Tensor,
        image_indices: Tensor,
        question_indices: Tensor,
        lexical: LexicalInputs = LexicalInputs(),
        image_groups: Tensor | None = None,
    ) -> Self:
        indices_within_image = (image_indices[:, None] == image_indices).tril(-1).sum(1)
        max_questions = int(indices_within_image.max()) + 1
        query_indices = image_indices * max_questions + indices_within_image
        return cls(
            images,
            questions,
            question_mask,
            image_indices,
            question_indices,
            max_questions,
            query_indices,
            lexical,
            image_groups,
        )


class LabeledBatch(NamedTuple):
    """The model's inputs, with the labels that only the loss, the dictionaries and scoring may read."""

    inputs: ModelInputs
    targets: Tensor  # (B,) columns of the logits
    boxes: Tensor  # (I, R, 4) as fractions of the image; all zeros where there is no box
    records: Sequence[Record]
    named_boxes: Tensor | None = None  # (B, R, 4): those that each question, or else its answer, names
