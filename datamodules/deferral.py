"""Defers the import of Lightning, which takes seconds, in the commands that only read splits."""

import sys

# `load_data` sets this before the DataModules are imported.
is_enabled = False


class DeferredDataModule:
    """The base of `VQADataModule` until `attach_lightning` replaces it."""

    def __init_subclass__(cls) -> None:
        # A user's subclass may call any method of LightningDataModule.
        if not cls.__module__.startswith("dci_lightning."):
            attach_lightning()


def get_base_class() -> type:
    if is_enabled and "lightning" not in sys.modules:
        return DeferredDataModule
    from lightning.pytorch import LightningDataModule

    return LightningDataModule


def attach_lightning() -> None:
    """Make every DataModule class a LightningDataModule."""
    from lightning.pytorch import LightningDataModule

    for subclass in DeferredDataModule.__subclasses__():
        subclass.__bases__ = (LightningDataModule,)
