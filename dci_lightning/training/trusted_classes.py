"""The classes that a run's config.yaml may name when the user has not passed it with --config.

The parser imports whatever a configuration names, and a run directory may come from someone else.
"""

import dataclasses
import inspect
import re
from datetime import timedelta
from functools import cache
from importlib import import_module
from pathlib import Path
from types import NoneType
from typing import Any, Literal, get_args, get_origin

from dci_lightning.settings import Settings
from dci_lightning.training.options import RUN_SETTINGS
from dci_lightning.utils.errors import UserError
from dci_lightning.utils.signatures import get_constructor_parameters

DATA_PACKAGE = "dci_lightning.datamodules"
TRUSTED_PACKAGES = (
    "dci_lightning.callbacks",
    DATA_PACKAGE,
    *(f"lightning.pytorch.{name}" for name in ("callbacks", "loggers", "profilers", "strategies")),
    *(f"lightning.pytorch.{name}" for name in ("accelerators", "plugins", "plugins.environments")),
)
SECTION_TYPES = {
    "model": Settings,
    "data": object,
    "seed_everything": int,
    **{name: option.type for name, option in RUN_SETTINGS.items()},
}
# Trainer arguments that also take one of Lightning's registered names, such as `ddp`.
REGISTRY_ARGUMENTS = ("accelerator", "strategy", "profiler")
PLAIN_TYPES = (bool, int, float, str, NoneType, Path, timedelta)


def require_trusted_classes(config: dict[str, Any], path: Path) -> None:
    # Lightning is imported only for a configuration that has more than data.
    types = SECTION_TYPES | ({"trainer": import_module("lightning.pytorch").Trainer} if "trainer" in config else {})
    model = config.get("model")
    name = model.get("class_path") if isinstance(model, dict) else None
    name = name or _find_untrusted_argument(config, types)
    if name := name or ", ".join(Settings.from_dict(model).class_names if model else []):
        raise UserError(
            f"In {path}, {name} is not one of dci-lightning's or Lightning's own classes or settings, and loading it "
            "could run code. If you trust the file, pass it with --config."
        )


@cache
def _get_trusted_classes(packages: tuple[str, ...]) -> dict[str, type]:
    """By exported name and by defining module, as a saved configuration may use either."""
    classes: dict[str, type] = {}
    for package in map(import_module, packages):
        for name, cls in inspect.getmembers(package, inspect.isclass):
            if cls.__module__.startswith(("dci_lightning.", "lightning.")):
                classes |= {f"{package.__name__}.{name}": cls, f"{cls.__module__}.{cls.__name__}": cls}
    return classes


def _get_argument_types(cls: type) -> dict[str, Any]:
    return {name: parameter.annotation for name, parameter in get_constructor_parameters(cls).items()}


def _is_plain(annotation: Any) -> bool:
    """Whether the parser leaves a string of this type as a string, and does not import it or open it as a file."""
    if (origin := get_origin(annotation)) is None:
        return annotation in PLAIN_TYPES
    is_container = origin.__name__ in ("Union", "UnionType", "list", "dict", "tuple", "Sequence")
    return origin is Literal or (is_container and all(map(_is_plain, get_args(annotation))))


def _find_untrusted_argument(arguments: object, types: dict[str, Any]) -> str | None:
    if not isinstance(arguments, dict):
        return repr(arguments)
    for name, value in arguments.items():
        if name not in types:
            return str(name)
        is_registered = name in REGISTRY_ARGUMENTS and isinstance(value, str) and re.fullmatch(r"\w+", value)
        if not (is_registered and not Path(value).is_file()) and (found := _find_untrusted_value(value, types[name])):
            return found
    return None


def _find_untrusted_value(value: object, annotation: Any) -> str | None:
    if _is_plain(annotation) or value is None or isinstance(value, int | float):
        return None
    if isinstance(value, list):
        return next(filter(None, (_find_untrusted_value(item, annotation) for item in value)), None)
    if not isinstance(value, dict):
        return repr(value)
    if getattr(annotation, "__name__", "") == "Trainer" or dataclasses.is_dataclass(annotation):
        return _find_untrusted_argument(value, _get_argument_types(annotation))
    class_path = str(value.get("class_path"))
    packages = (DATA_PACKAGE,) if class_path.startswith(DATA_PACKAGE) else TRUSTED_PACKAGES
    cls = _get_trusted_classes(packages).get(class_path)
    if cls is None or value.keys() - {"class_path", "init_args"}:
        return repr(value.get("class_path", value))
    return _find_untrusted_argument(value.get("init_args", {}), _get_argument_types(cls))
