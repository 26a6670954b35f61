"""Where each data set is read, checked, split and batched."""

from importlib import import_module
from typing import TYPE_CHECKING

__all__ = [
    "HAM10000", "SLAKE", "SLAKECP", "VQARAD", "CheXpert", "ChestXray14", "Combined", "PathVQA", "Phantom", "Table",
    "VQADataModule",
]  # fmt: skip

if TYPE_CHECKING:
    from dci_lightning.datamodules.base import VQADataModule
    from dci_lightning.datamodules.combined import Combined
    from dci_lightning.datamodules.label_datasets import HAM10000, ChestXray14, CheXpert
    from dci_lightning.datamodules.pathvqa import PathVQA
    from dci_lightning.datamodules.phantom import Phantom
    from dci_lightning.datamodules.slake import SLAKE, SLAKECP
    from dci_lightning.datamodules.table import Table
    from dci_lightning.datamodules.vqarad import VQARAD
else:

    def __getattr__(name: str) -> type:
        """Import the DataModules on first use, so that `readers` can be imported without torch."""
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        # All at once, because the command line finds a subclass by its short name only once it is imported.
        for module_name in ("base", "combined", "label_datasets", "pathvqa", "phantom", "slake", "table", "vqarad"):
            members = vars(import_module(f"{__name__}.{module_name}"))
            globals().update({key: members[key] for key in __all__ if key in members})
        return globals()[name]

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
