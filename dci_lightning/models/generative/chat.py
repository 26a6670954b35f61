"""Token ids of prompts and answers, as the model's own processor and chat template give them."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from PIL import Image
from torch import Tensor

from dci_lightning.utils.errors import require

QUESTION_PLACEHOLDER, ANSWER_PLACEHOLDER = "QuestionPlaceholder", "AnswerPlaceholder"


def get_image_options(model_type: str, image_size: int) -> dict[str, Any]:
    """SmolVLM's processors would otherwise enlarge an image, and split it into tiles."""
    is_tiled = model_type in ("smolvlm", "idefics3")
    return {"do_image_splitting": False, "size": {"longest_edge": image_size}} if is_tiled else {}


class Template(NamedTuple):
    """What all prompts with one number of images share.

    Attributes:
        text: The conversation up to the answer, with its image tokens not yet expanded.
        head: The ids up to the question, with the image tokens expanded.
        skipped_count: The number of tokens of `text` that `head` replaces.
        inputs: The processor's output for `text`, without the pixels.
    """

    text: str
    head: list[int]
    skipped_count: int
    inputs: dict[str, Tensor]


class ChatFormat:
    """Images are square and of one size, so the processor runs once for each number of images, not for each question.

    Attributes:
        end_id: The token that ends an answer in the chat template.
        stop_ids: The tokens that end generation.
    """

    def __init__(self, processor: Any, model: Any, image_size: int) -> None:
        self.processor, self.tokenizer, self.image_size = processor, processor.tokenizer, image_size
        require(processor.chat_template, "generative.model has no chat template. Use its instruction-tuned version.")
        self.image_token_id, self.templates = model.config.image_token_id, dict[int, Template]()
        self.image_options = get_image_options(model.config.model_type, image_size)
        special_tokens = {i: t.content for i, t in self.tokenizer.added_tokens_decoder.items() if t.special}
        special_tokens[self.image_token_id] = self.tokenizer.convert_ids_to_tokens(self.image_token_id)
        self.special_pattern = re.compile("|".join(map(re.escape, special_tokens.values())))

        before, _, after = self.render_conversation(1, QUESTION_PLACEHOLDER, ANSWER_PLACEHOLDER).partition(
            ANSWER_PLACEHOLDER
        )
        self.answer_context, self.context_length = before, len(self._tokenize(before.rstrip(" ")))
        ending = (index for index in self._tokenize(after) if index in special_tokens)
        self.end_id = next(ending, self.tokenizer.eos_token_id)
        self.stop_ids = sorted({self.end_id, *np.ravel(model.generation_config.eos_token_id).tolist()} - {None})
        self.period_id = self._tokenize("Yes.")[-1]

    def render_conversation(self, image_count: int, question: str, answer: str) -> str:
        content = [*({"type": "image"} for _ in range(image_count)), {"type": "text", "text": question}]
        reply = [{"type": "text", "text": answer}]
        messages = [{"role": "user", "content": content}, {"role": "assistant", "content": reply}]
        return self.processor.apply_chat_template(messages, tokenize=False)

    def process_images(self, images: Sequence[Image.Image]) -> dict[str, Tensor]:
        """Return the arguments of the model's `get_image_features`."""
        return self.processor.image_processor([[image] for image in images], return_tensors="pt", **self.image_options)

    def get_template(self, image_count: int) -> Template:
        if image_count not in self.templates:
            conversation = self.render_conversation(image_count, QUESTION_PLACEHOLDER, ANSWER_PLACEHOLDER)
            # A space before the answer is part of its first token.
            text = conversation.partition(ANSWER_PLACEHOLDER)[0].rstrip(" ")
            inputs = self.processor(
                text=[text],
                images=[[Image.new("RGB", (self.image_size,) * 2)] * image_count],
                add_special_tokens=not text.startswith(self.tokenizer.bos_token or "\0"),
                return_tensors="pt",
                **self.image_options,
            )
            expanded, unexpanded = inputs["input_ids"][0].tolist(), self._tokenize(text)
            pairs = enumerate(zip(reversed(expanded), reversed(unexpanded), strict=False))
            shared_count = next(count for count, (a, b) in pairs if a != b or a == self.image_token_id)
            require(
                QUESTION_PLACEHOLDER in self.tokenizer.decode(expanded[-shared_count:]),
                "generative.model is not supported: its chat template puts the question before the images.",
            )
            inputs = {name: value for name, value in inputs.items() if not name.startswith("pixel_")}
            self.templates[image_count] = Template(
                text, expanded[:-shared_count], len(unexpanded) - shared_count, inputs
            )
        return self.templates[image_count]

    def encode_question(self, question: str, image_count: int) -> list[int]:
        """Return the ids between the template's `head` and the answer."""
        template = self.get_template(image_count)
        text = template.text.replace(QUESTION_PLACEHOLDER, self._escape(question))
        return self._tokenize(text)[template.skipped_count :]

    def encode_answer(self, answer: str) -> list[int]:
        """Return the ids that follow any prompt, without `end_id`."""
        return self._tokenize(self.answer_context + self._escape(answer))[self.context_length :]

    def encode_text(self, text: str) -> list[int]:
        return self._tokenize(f" {self._escape(text)}")

    def decode_answer(self, ids: Sequence[int]) -> str:
        return self.tokenizer.decode(ids, skip_special_tokens=True).strip()

    def _tokenize(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False)

    def _escape(self, text: str) -> str:
        """Insert a space into each special token, so that a user's text stays text."""
        return self.special_pattern.sub(lambda match: f"{match[0][0]} {match[0][1:]}", text.strip())
