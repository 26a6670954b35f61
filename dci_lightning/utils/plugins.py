"""Users' own classes, by name. Only the user's command imports one; a stored name finds it among those imported."""

import sys
from collections.abc import Iterable
from pathlib import Path
from pkgutil import resolve_name

from dci_lightning.utils.errors import UserError, get_first_line


def import_classes(names: Iterable[str], directories: Iterable[Path] = ()) -> list[type]:
    """The working directory and `directories` are searched after the installed packages."""
    classes = []
    for name in names:
        sys.path += [str(path) for path in map(Path.absolute, (Path(), *directories)) if str(path) not in sys.path]
        try:
            classes.append(resolve_name(name))
        except (AttributeError, ImportError, ValueError) as error:
            raise UserError(
                f"The class {name!r} could not be imported: {get_first_line(error)}\n"
                "Put its module in the working directory, or beside the configuration file that names it."
            ) from error
    return classes


def find_subclass[Base](base: type[Base], name: str) -> type[Base] | None:
    module_name, _, class_name = name.rpartition(".")
    # Not `getattr`, which would trigger a package's lazy imports.
    cls = getattr(sys.modules.get(module_name), "__dict__", {}).get(class_name)
    return cls if isinstance(cls, type) and issubclass(cls, base) else None


def get_subclass[Base](base: type[Base], name: str) -> type[Base]:
    if (cls := find_subclass(base, name)) is None:
        raise UserError(
            f"{name!r} is not an imported subclass of {base.__name__}, and a checkpoint never imports code. "
            "If you trust it, import its module, or name it with --config or --model.class_path."
        )
    return cls
