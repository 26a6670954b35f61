"""Read PMC-CLIP's weights in either published layout: one training checkpoint, or one file for each component."""

from collections.abc import Iterable
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

import numpy as np
import torch
from huggingface_hub import hf_hub_download
from torch import Tensor, nn

from dci_lightning.utils.errors import require
from dci_lightning.utils.library_errors import convert_errors

REPOSITORY = "axiong/pmc_oa_beta"
CHECKPOINT_NAME = "checkpoint.pt"
# The files of axiong/pmc_oa, by their key prefix in checkpoint.pt. The first is published as
# "image_encoder(resnet50).pth", and download tools escape or replace the parentheses.
COMPONENT_PATTERNS = {
    "visual.": "image_encoder*resnet50*.pth",
    "text_encoder.": "text_encoder.pth",
    "text_projection": "text_projection_layer.pth",
}
# In the authors' files, and used by neither encoder.
UNUSED_PREFIXES = (
    "fusion_module.",
    "img_special_token",
    "ln_final.",
    "logit_scale",
    "mlm_projection",
    "positional_embedding",
    "text_encoder.embeddings.position_ids",
    "text_encoder.pooler.",
)
# checkpoint.pt includes the optimizer, whose learning rate is a float64 scalar, pickled under NumPy 1's module name.
NUMPY_SCALAR_GLOBALS: list[Any] = [
    (np.float64().__reduce__()[0], "numpy.core.multiarray.scalar"),
    np.dtype,
    np.dtypes.Float64DType,
]
EXPECTED_LAYOUT = (
    f"--model.encoders.pmc_clip_weights must name {CHECKPOINT_NAME}, or a directory with "
    "image_encoder(resnet50).pth, text_encoder.pth and text_projection_layer.pth."
)


def read_weights(location: str | None, prefixes: dict[str, str]) -> dict[str, Tensor]:
    """The state_dict of one encoder.

    Args:
        location: checkpoint.pt, a component file, or the directory of either. None downloads checkpoint.pt.
        prefixes: The authors' key prefixes to read, each mapped to its replacement.
    """
    path = Path(location or _download_checkpoint()).expanduser()
    require(path.exists(), f"{path} is missing. {EXPECTED_LAYOUT}")
    if path.is_dir() and not any(map(_is_component, path.iterdir())):
        path /= CHECKPOINT_NAME
        require(path.is_file(), f"{path.parent} has no PMC-CLIP weights. {EXPECTED_LAYOUT}")
    weights = _read_components(path, prefixes) if path.is_dir() or _is_component(path) else _read_checkpoint(path)
    return {
        new_prefix + key.removeprefix(prefix): value
        for key, value in weights.items()
        for prefix, new_prefix in prefixes.items()
        if key.startswith(prefix) and not key.startswith(UNUSED_PREFIXES)
    }


def load_weights(encoder: nn.Module, weights: dict[str, Tensor]) -> None:
    """A strict `load_state_dict` with a one-line error."""
    expected_shapes = {key: value.shape for key, value in encoder.state_dict().items()}
    actual_shapes = {key: value.shape for key, value in weights.items()}
    mismatched_keys = sorted({key for key, _ in expected_shapes.items() ^ actual_shapes.items()})
    require(
        not mismatched_keys,
        f"{len(mismatched_keys)} PMC-CLIP weights are missing, unexpected or of the wrong shape: "
        f"{mismatched_keys[:3]}. Check --model.encoders.pmc_clip_weights.",
    )
    encoder.load_state_dict(weights)


def _download_checkpoint() -> str:
    advice = (
        f"Fetch {CHECKPOINT_NAME} from https://huggingface.co/datasets/{REPOSITORY} and pass\n"
        "--model.encoders.pmc_clip_weights FILE, or use small general-purpose encoders with\n"
        "--config experiments/overlays/quick.yaml."
    )
    with convert_errors("PMC-CLIP's weights could not be downloaded", advice):
        # The client sends the user's token, and retries on HTTP 429.
        return hf_hub_download(REPOSITORY, CHECKPOINT_NAME, repo_type="dataset")


def _is_component(path: Path) -> bool:
    return any(path.match(pattern) for pattern in COMPONENT_PATTERNS.values())


def _read_checkpoint(path: Path) -> dict[str, Tensor]:
    weights = _read_tensors(path)
    unknown_keys = [key for key in weights if not key.startswith((*UNUSED_PREFIXES, *COMPONENT_PATTERNS))]
    require(not unknown_keys, f"{path} has weights that PMC-CLIP does not have: {unknown_keys[:3]}. {EXPECTED_LAYOUT}")
    return weights


def _read_components(path: Path, prefixes: Iterable[str]) -> dict[str, Tensor]:
    directory = path if path.is_dir() else path.parent
    weights: dict[str, Tensor] = {}
    for prefix in prefixes:
        pattern = COMPONENT_PATTERNS[prefix]
        matches = [path] if path.match(pattern) else sorted(directory.glob(pattern))
        require(matches, f"{directory / pattern} is missing. {EXPECTED_LAYOUT}")
        require(
            len(matches) == 1,
            f"{directory} has {len(matches)} files that match {pattern}: {[match.name for match in matches]}. "
            "Set --model.encoders.pmc_clip_weights to one of them.",
        )
        weights |= {prefix + key: value for key, value in _read_tensors(matches[0]).items()}
    return weights


def _read_tensors(path: Path) -> dict[str, Tensor]:
    """The state_dict in a file, without DDP's prefix. A bare tensor gets the empty key."""
    with convert_errors(f"{path} could not be read", "If it is incomplete, download it again."):
        try:
            with torch.serialization.safe_globals(NUMPY_SCALAR_GLOBALS):
                contents = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
        except UnpicklingError as error:
            # torch's message advises an unsafe load. The error that it replaces names the rejected object.
            raise error.__context__ or error from None
        state_dict = {"": contents} if isinstance(contents, Tensor) else contents.get("state_dict", contents)
        return {key.removeprefix("module."): value.detach() for key, value in state_dict.items()}
