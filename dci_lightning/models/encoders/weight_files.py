"""The local files from which encoders are loaded."""

from pathlib import Path
from typing import Any

from dci_lightning.models.encoders.pmc_clip_weights import CHECKPOINT_NAME, COMPONENT_PATTERNS
from dci_lightning.utils.files import list_files


def find_weight_files(encoders: dict[str, Any]) -> dict[str, list[Path]]:
    """Return each of the `encoders` settings that names local weights or a tokenizer, with its files."""
    locations = {}
    for setting in filter(encoders.get, ("vision", "second_vision", "text")):
        match encoders[setting].split(":", 2):
            case ["pmc-clip"] if encoders["pretrained"]:
                locations["encoders.pmc_clip_weights"] = encoders["pmc_clip_weights"]
                if setting == "text":
                    locations["encoders.pmc_clip_tokenizer"] = encoders["pmc_clip_tokenizer"]
            case ["pmc-clip" | "tiny" | "timm", *_] | ["open_clip", "hf-hub", _]:
                pass
            case ["open_clip", "local-dir", directory]:
                locations[f"encoders.{setting}"] = directory
            case ["open_clip", *_]:
                locations[f"encoders.{setting}"] = encoders[setting].partition("/")[2]
            case _:
                locations[f"encoders.{setting}"] = encoders[setting]
    paths = {name: Path(location).expanduser() for name, location in locations.items() if location}
    return {name: _list_files(name, path) for name, path in paths.items() if path.exists()}


def _list_files(setting: str, path: Path) -> list[Path]:
    if setting != "encoders.pmc_clip_weights":
        return list_files(path)
    # One component file stands for its siblings too.
    path = path.parent if any(map(path.match, COMPONENT_PATTERNS.values())) else path
    return list_files(path, [CHECKPOINT_NAME, *COMPONENT_PATTERNS.values()])
