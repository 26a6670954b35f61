"""Inference on single images."""

from collections.abc import Sequence
from os import PathLike

import torch
from PIL import Image

from dci_lightning.checkpoints.serialization import Checkpoint
from dci_lightning.data.answers import normalize_text
from dci_lightning.data.records import find_question_problem
from dci_lightning.imaging.loading import ImageSource, read_image, resize_to_square
from dci_lightning.inference.answers import Answer, decode_answers
from dci_lightning.inference.explanation import Explanation
from dci_lightning.inference.saliency import compute_heatmaps, get_heatmap_method
from dci_lightning.models.batch import EncoderOutput, ModelInputs
from dci_lightning.models.collator import collate_questions
from dci_lightning.models.decoders import Candidates
from dci_lightning.models.encoders import TextEncoder, VisionEncoder
from dci_lightning.models.features import QUESTION_BATCH_SIZE, encode_image
from dci_lightning.models.network import NetworkOutput
from dci_lightning.utils.errors import UserError, require
from dci_lightning.utils.files import compute_hash

TOP_ENTRY_COUNT = 5


class Predictor:
    """Answers questions with a checkpoint. The latest image's features are kept for the next question.

    An image is a path, a Pillow image, a NumPy array or a tensor. `choices` restricts the answer to those texts.

    Attributes:
        abstain: Whether to withhold the answer about an image or question that is unlike the training data.
        training_data: The names of the data sets that the model was trained on.
    """

    def __init__(
        self,
        checkpoint: str | PathLike[str],
        device: str | None = None,
        vision_encoder: VisionEncoder | None = None,
        text_encoder: TextEncoder | None = None,
        abstain: bool = True,
    ) -> None:
        self.device = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
        model = (stored := Checkpoint.open(checkpoint)).load_model(vision_encoder, text_encoder)
        self.abstain, self.training_data = abstain, [stage.data for stage in stored.load_provenance().stages]
        self.model = model.to(self.device).eval().requires_grad_(False)
        self._cached_image: tuple[str, EncoderOutput] | None = None

    def ask(self, image: ImageSource, question: str, choices: Sequence[str] | None = None) -> Answer:
        return self.ask_many(image, [question], [choices])[0]

    def ask_many(
        self, image: ImageSource, questions: Sequence[str], choices: Sequence[Sequence[str] | None] | None = None
    ) -> list[Answer]:
        """`choices` has one entry for each question: a list of texts, or None."""
        require(not isinstance(questions, str), "questions must be a list of strings. Use `ask` for one question.")
        choice_lists = [_validate_choices(row) for row in choices or [None] * len(questions)]
        require(len(choice_lists) == len(questions), f"choices must have {len(questions)} entries, one per question.")
        decoded, answers = read_image(image), []
        for start in range(0, len(questions), QUESTION_BATCH_SIZE):
            batch = slice(start, start + QUESTION_BATCH_SIZE)
            inputs, candidates = self._collate(decoded, questions[batch], choice_lists[batch])
            answers += self._decode(self.model.infer(inputs), candidates)
        return answers

    def explain(self, image: ImageSource, question: str, choices: Sequence[str] | None = None) -> Explanation:
        inputs, candidates = self._collate(decoded := read_image(image), [question], [_validate_choices(choices)])
        output, heatmaps = compute_heatmaps(self.model, inputs, candidates)
        (answer,), attention = self._decode(output, candidates), []
        if answer.answer and output.image_attention is not None and output.question_attention is not None:
            attention = ((output.image_attention[0] + output.question_attention[0]) / 2).tolist()
        prototype_count = len(self.model.network.visual_dictionary)
        return Explanation(
            answer,
            decoded,
            question,
            heatmaps[0].cpu().numpy() * bool(answer.answer),
            get_heatmap_method(self.model),
            prototypes=_select_top_entries(range(prototype_count), attention[:prototype_count]),
            concepts=_select_top_entries(self.model.concepts, attention[prototype_count:]),
        )

    def _decode(self, output: NetworkOutput, candidates: Candidates) -> list[Answer]:
        answers = decode_answers(self.model, output.logits, candidates, output.novelty)
        return [answer.withhold_if_abstained() for answer in answers] if self.abstain else answers

    def _collate(
        self, image: Image.Image, questions: Sequence[str], choices: Sequence[Sequence[str]]
    ) -> tuple[ModelInputs, Candidates]:
        for question in questions:
            if problem := find_question_problem(question):
                raise UserError(f"{problem.capitalize()}.")
        pixels = resize_to_square(image, self.model.vision.image_size)
        key, cached = compute_hash(pixels.tobytes()), self._cached_image
        if cached is None or cached[0] != key:
            cached = self._cached_image = key, encode_image(self.model.vision, image)
        image_indices = torch.zeros(len(questions), dtype=torch.long, device=self.device)
        inputs = collate_questions(self.model, cached[1], image_indices, questions, choices)
        return inputs, self.model.network.decoder.get_candidates(questions, choices)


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
