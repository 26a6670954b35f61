"""Inference on one question's images at a time."""

from collections.abc import Sequence
from itertools import batched
from os import PathLike
from pathlib import Path

import torch
from PIL import Image
from torch import nn

from dci_lightning.checkpoints.serialization import Checkpoint
from dci_lightning.data.answers import normalize_text
from dci_lightning.data.records import Record, find_question_problem
from dci_lightning.imaging.limits import DEFAULT_SLICE_COUNT
from dci_lightning.imaging.volumes import ImageSources, read_images
from dci_lightning.inference.explanation import Explanation
from dci_lightning.models.base import Answer, Batch, ModelOutput
from dci_lightning.models.base.batches import move_batch
from dci_lightning.utils.errors import UserError, require

TOP_ENTRY_COUNT = 5
BATCH_SIZE = 256


class Predictor:
    """Answers questions with a checkpoint. The latest images' features are kept for the next question.

    `image` is a path, a Pillow image, a NumPy array or a tensor, or a list of those in the order of training. A path
    may be a volume. `choices` restricts the answer to those texts.

    Attributes:
        abstain: Whether to withhold the answer about an image or question that is unlike the training data.
        training_data: The names of the data sets that the model was trained on.
    """

    def __init__(
        self,
        checkpoint: str | PathLike[str],
        device: str | None = None,
        vision_encoder: nn.Module | None = None,
        text_encoder: nn.Module | None = None,
        abstain: bool = True,
    ) -> None:
        self.device = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
        model = (stored := Checkpoint.open(checkpoint)).load_model(vision_encoder, text_encoder)
        self.abstain, self.training_data = abstain, [stage.data for stage in stored.load_provenance().stages]
        self.model = model.to(self.device).eval().requires_grad_(False)

    def read_images(self, image: ImageSources) -> list[Image.Image]:
        """Return the images that the model gets, with as many slices of a volume as in training."""
        images = read_images(image, self.model.summary.slice_count or DEFAULT_SLICE_COUNT)
        self.model.require_image_count(len(images))
        return images

    def ask(self, image: ImageSources, question: str, choices: Sequence[str] | None = None) -> Answer:
        return self.ask_many(image, [question], [choices])[0]

    def ask_many(
        self, image: ImageSources, questions: Sequence[str], choices: Sequence[Sequence[str] | None] | None = None
    ) -> list[Answer]:
        """`choices` has one entry for each question: a list of texts, or None."""
        require(not isinstance(questions, str), "questions must be a list of strings. Use `ask` for one question.")
        choice_lists = [_validate_choices(row) for row in choices or [None] * len(questions)]
        require(len(choice_lists) == len(questions), f"choices must have {len(questions)} entries, one per question.")
        decoded, answers = self.read_images(image), []
        for rows in batched(zip(questions, choice_lists, strict=True), BATCH_SIZE):
            batch = self._collate(decoded, rows)
            answers += self._decode(self.model.infer(batch.inputs), batch)
        return answers

    def explain(
        self, image: ImageSources, question: str, choices: Sequence[str] | None = None, *, with_heatmaps: bool = True
    ) -> Explanation:
        """`with_heatmaps=False` skips the heat maps, which may take a backward pass."""
        batch = self._collate(decoded := self.read_images(image), [(question, _validate_choices(choices))])
        if method := self.model.heatmap_method if with_heatmaps else "":
            output, heatmaps = self.model.compute_heatmaps(batch)
        else:
            output, heatmaps = self.model.infer(batch.inputs), torch.zeros(1, len(decoded), 1, 1)
        (answer,) = self._decode(output, batch)
        prototypes, concepts = self.model.get_dictionary_attention(output) if answer.answer else ([], [])
        return Explanation(
            answer,
            decoded,
            question,
            heatmaps[0].reshape(len(decoded), *heatmaps.shape[-2:]).cpu().numpy() * bool(answer.answer),
            method,
            prototypes=_select_top_entries(range(len(prototypes)), prototypes),
            concepts=_select_top_entries(self.model.concepts, concepts),
        )

    def _decode(self, output: ModelOutput, batch: Batch) -> list[Answer]:
        answers = self.model.predict_answers(output, batch.records)
        return [answer.withhold_if_abstained() for answer in answers] if self.abstain else answers

    def _collate(self, images: list[Image.Image], rows: Sequence[tuple[str, list[str]]]) -> Batch:
        for question, _ in rows:
            if problem := find_question_problem(question):
                raise UserError(f"{problem.capitalize()}.")
        paths = (Path(),) * (len(images) - 1)
        records = [
            Record("", Path(), question, "", "", choices=tuple(choices), further_images=paths)
            for question, choices in rows
        ]
        return move_batch(self.model.collate(records, [images] * len(records)), self.device)


def _validate_choices(choices: Sequence[str] | None) -> list[str]:
    texts = list(choices or [])
    is_valid = not isinstance(choices, str) and all(isinstance(text, str) and text.strip() for text in texts)
    require(is_valid, f"choices must be a list of non-empty strings, not {choices!r:.200}.")
    require(len(set(map(normalize_text, texts))) == len(texts), f"choices must be distinct, not {texts!r:.200}.")
    return texts


def _select_top_entries[Name](names: Sequence[Name], weights: list[float]) -> dict[Name, float]:
    # An export's rare concepts have no name.
    entries = [entry for entry in zip(names, weights, strict=False) if entry[0] != ""]
    ranked = sorted(entries, key=lambda entry: -entry[1])
    return {name: round(weight, 4) for name, weight in ranked[:TOP_ENTRY_COUNT]}
