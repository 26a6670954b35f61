"""The body of a request to OpenAI's chat completions endpoint. Fields that are not declared here are ignored."""

import base64
import re
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, Field, ValidationError, field_validator

from dci_lightning.imaging.limits import MAX_VOLUME_SLICES
from dci_lightning.inference.prompts import Prompt, parse_prompt
from dci_lightning.utils.errors import UserError, require

DATA_URL_PREFIX = re.compile(r"data:[^,]{0,200};base64,", re.IGNORECASE)
MAX_MESSAGE_COUNT = 256
MAX_ERROR_CHARACTERS = 300


class TextPart(BaseModel):
    type: Literal["text"]
    text: str


class ImageURL(BaseModel):
    url: str


class ImagePart(BaseModel):
    type: Literal["image_url"]
    image_url: ImageURL

    def decode_url(self) -> bytes:
        """The media type is ignored: images are decoded by content."""
        if not (prefix := DATA_URL_PREFIX.match(url := self.image_url.url)):
            raise UserError("image_url.url must be a data URL, as in data:image/png;base64,... No URL is fetched.")
        try:
            # The base64 command wraps its output.
            return base64.b64decode("".join(url[prefix.end() :].splitlines()), validate=True)
        except ValueError as error:
            raise UserError(f"image_url.url has invalid base64: {error}") from None


class Message(BaseModel):
    role: str
    content: list[Annotated[TextPart | ImagePart, Field(discriminator="type")]] = Field(
        default=[], max_length=MAX_VOLUME_SLICES + 1, fail_fast=True
    )

    @field_validator("content", mode="before")
    @classmethod
    def convert_to_parts(cls, content: Any) -> Any:
        return [{"type": "text", "text": content}] if isinstance(content, str) else content or []


class StreamOptions(BaseModel):
    include_usage: bool | None = None


class ResponseFormat(BaseModel):
    type: Literal["text"]


class ChatRequest(BaseModel):
    messages: list[Message] = Field(max_length=MAX_MESSAGE_COUNT, fail_fast=True)
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    n: Literal[1] | None = None
    response_format: ResponseFormat | None = None

    @classmethod
    def from_json(cls, body: bytes | bytearray) -> Self:
        try:
            return cls.model_validate_json(body)
        except ValidationError as error:
            first = error.errors(include_input=False)[0]
            location = ".".join(map(str, first["loc"])) or "The request body"
            raise UserError(f"{location}: {first['msg']}"[:MAX_ERROR_CHARACTERS]) from None

    def read_prompt(self) -> Prompt:
        require(self.messages and self.messages[-1].role == "user", "messages must end with a message of role user.")
        return parse_prompt("\n".join(part.text for part in self.messages[-1].content if isinstance(part, TextPart)))

    def read_images(self) -> list[bytes]:
        """Return the images of the last message that has any, which a follow-up question is about."""
        for message in reversed(self.messages):
            if images := [part.decode_url() for part in message.content if isinstance(part, ImagePart)]:
                return images
        raise UserError("messages has no image. Add a content part of type image_url, with a data URL.")
