"""Load an encoder by its name in the settings, or rebuild one from a checkpoint's config.

open_clip, timm and transformers take seconds to import, so each is imported when an encoder needs it.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from pkgutil import resolve_name
from typing import Any

from dci_lightning.models.encoders.base import CUSTOM_KIND, Encoder, EncoderConfig, TextEncoder, VisionEncoder
from dci_lightning.models.encoders.output import EncoderOutput
from dci_lightning.models.encoders.pair import PAIR_KIND, VisionPair
from dci_lightning.settings import EncoderSettings
from dci_lightning.utils.errors import require
from dci_lightning.utils.library_errors import convert_errors

__all__ = ["EncoderOutput", "TextEncoder", "VisionEncoder", "load_text", "load_vision", "rebuild_encoders"]

# By modality and config["kind"]. A checkpoint can select no other class.
ENCODER_CLASSES = {
    "vision": {
        "open_clip": "clip:OpenClipVision",
        "pmc-clip": "pmc_clip:PmcClipVision",
        "timm": "timm_vision:TimmVision",
        "tiny": "tiny:TinyVision",
        "transformers": "transformers_vision:TransformersVision",
    },
    "text": {
        "open_clip": "clip:OpenClipText",
        "pmc-clip": "pmc_clip:PmcClipText",
        "transformers": "transformers_text:TransformersText",
    },
}
# Config keys that affect the outputs and that loading a state_dict does not restore.
STATELESS_KEYS = ("image_size", "mean", "std", "grid", "pooling", "max_tokens", "tokenizer")


def load_vision(settings: EncoderSettings) -> VisionEncoder:
    """Load the encoder that `settings.vision` names, paired with `settings.second_vision` if that is set."""
    first = _load_single_vision(settings)
    if settings.second_vision is None:
        return first
    image_size = settings.second_image_size or settings.image_size
    second = _load_single_vision(replace(settings, vision=settings.second_vision, image_size=image_size), "second_")
    (pair := VisionPair(first, second)).infer_output_dimensions()
    return pair


def _load_single_vision(settings: EncoderSettings, option_prefix: str = "") -> VisionEncoder:
    with _convert_load_errors("vision", settings.vision, option_prefix):
        match settings.vision.split(":", 1):
            case ["pmc-clip" | "tiny" as kind]:
                encoder = _import_class("vision", kind).load(settings)
            case ["open_clip" | "timm" as kind, name]:
                encoder = _import_class("vision", kind).load(name, settings)
            case _:
                encoder = _import_class("vision", "transformers").load(settings.vision, settings)
    with convert_errors(
        f"The vision encoder {settings.vision!r} failed on an input of image_size {encoder.image_size}",
        f"Set --model.encoders.{option_prefix}image_size to the size that it was trained at, or use another encoder.",
    ):
        encoder.infer_output_dimensions()
    return encoder


def load_text(settings: EncoderSettings, training_questions: Sequence[str]) -> TextEncoder:
    """Load the encoder that `settings.text` names. An untrained one takes its vocabulary from `training_questions`."""
    with _convert_load_errors("text", settings.text):
        match settings.text.split(":", 1):
            case ["pmc-clip"]:
                return _import_class("text", "pmc-clip").load_pmc_clip(settings, training_questions)
            case ["tiny"]:
                return _import_class("text", "transformers").create_tiny(training_questions)
            case ["open_clip", name]:
                return _import_class("text", "open_clip").load(name, settings)
            case _:
                return _import_class("text", "transformers").load(settings.text, settings)


def rebuild_encoders(
    vision_config: EncoderConfig,
    text_config: EncoderConfig,
    vision_encoder: VisionEncoder | None = None,
    text_encoder: TextEncoder | None = None,
) -> tuple[VisionEncoder, TextEncoder]:
    """The encoders to load a checkpoint's weights into.

    Args:
        vision_config: The stored config of the vision encoder.
        text_config: The stored config of the text encoder.
        vision_encoder: Returned in place of a new instance. Required if the stored class is user-defined.
        text_encoder: The same, for the text encoder.
    """
    return (
        _rebuild_encoder("vision", VisionEncoder, vision_config, vision_encoder),
        _rebuild_encoder("text", TextEncoder, text_config, text_encoder),
    )


def _rebuild_encoder(modality: str, base_class: type, config: EncoderConfig, instance: Encoder | None) -> Any:
    keyword = f"{modality}_encoder"
    if instance is None:
        require(
            config["kind"] != CUSTOM_KIND,
            f"The checkpoint's {modality} encoder is the user-defined class {config.get('class')!r}, and a checkpoint "
            f"never imports code. Open it from Python with an instance: dci_lightning.load(PATH, {keyword}=INSTANCE).",
        )
        if (modality, config["kind"]) == ("vision", PAIR_KIND):
            return VisionPair(*(_rebuild_encoder(modality, base_class, part, None) for part in config["components"]))
        return _import_class(modality, config["kind"])(config)
    require(isinstance(instance, base_class), f"{keyword} must be a {base_class.__name__} instance, not {instance!r}.")
    for key in STATELESS_KEYS:
        actual, expected = instance.config.get(key), config.get(key)
        require(
            actual == expected,
            f"{keyword} has {key}={actual!r:.80}, but the checkpoint was trained with {key}={expected!r:.80}.",
        )
    return instance


def list_encoder_modules(settings: EncoderSettings) -> list[str]:
    names = (("vision", settings.vision), ("vision", settings.second_vision), ("text", settings.text))
    classes = ((ENCODER_CLASSES[modality], name.partition(":")[0]) for modality, name in names if name)
    return [f"{__name__}.{paths.get(kind, paths['transformers']).partition(':')[0]}" for paths, kind in classes]


def _import_class(modality: str, kind: str) -> Any:
    return resolve_name(f"{__name__}.{ENCODER_CLASSES[modality][kind]}")


def _convert_load_errors(modality: str, name: str, option_prefix: str = "") -> AbstractContextManager[None]:
    option = "pmc_clip_tokenizer" if (modality, name) == ("text", "pmc-clip") else option_prefix + modality
    return convert_errors(
        f"The {modality} encoder {name!r} could not be loaded",
        f"Check the name and the connection, or set --model.encoders.{option} to a local directory.",
    )
