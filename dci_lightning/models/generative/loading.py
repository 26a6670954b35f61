"""The frozen base model and its processor, pinned to one revision."""

from pathlib import Path
from typing import Any

import torch
from huggingface_hub import hf_hub_download
from transformers import CONFIG_NAME, AutoModelForImageTextToText, AutoProcessor, logging

from dci_lightning.settings import GenerativeSettings
from dci_lightning.utils.errors import require
from dci_lightning.utils.files import compute_file_hash, compute_hash, list_files
from dci_lightning.utils.library_errors import convert_errors

MODEL_FILE_PATTERNS = ("*.safetensors", "*.json", "*.jinja")


def find_model_files(name: str) -> list[Path]:
    """The files of a local model. A Hub model has none."""
    return list_files(path, MODEL_FILE_PATTERNS) if (path := Path(name).expanduser()).is_dir() else []


def load_base_model(settings: GenerativeSettings, stored_revision: str | None) -> tuple[Any, Any, str]:
    """Return the model, its processor and its revision: a Hub commit, or the hash of a directory's files."""
    name, files = str(settings.model), find_model_files(str(settings.model))
    source = str(Path(name).expanduser()) if files else name
    with convert_errors(
        f"Cannot load the vision-language model {name}",
        "generative.model must be a directory or a Hub name, with safetensors weights and an architecture that is "
        "part of transformers. A gated model needs `hf auth login`.",
    ):
        if files:
            revision = compute_hash([*map(compute_file_hash, files)])
        else:
            # A snapshot directory is named after its commit.
            revision = Path(
                hf_hub_download(name, CONFIG_NAME, revision=stored_revision or settings.revision)
            ).parent.name
        require(
            stored_revision in (None, revision),
            f"The files of {name} are not those that the checkpoint was trained with. Restore them.",
        )
        logging.disable_progress_bar()
        options = {"trust_remote_code": False, "revision": None if files else revision}
        # A configuration could otherwise name an attention kernel on the Hub.
        model, report = AutoModelForImageTextToText.from_pretrained(
            source,
            **options,
            dtype=getattr(torch, settings.frozen_dtype),
            attn_implementation="sdpa",
            use_safetensors=True,
            output_loading_info=True,
        )
        missing_keys = sorted(report["missing_keys"])
        require(not missing_keys, f"{name} lacks {len(missing_keys)} weight(s), such as {missing_keys[:1]}.")
        return model.eval().requires_grad_(False), AutoProcessor.from_pretrained(source, **options), revision
