"""The error for an operation that `Trainer(deterministic=True)` cannot run."""

from collections.abc import Iterator
from contextlib import contextmanager

from dci_lightning.utils.errors import UserError


@contextmanager
def convert_determinism_errors() -> Iterator[None]:
    """torch raises a plain RuntimeError, whose advice applies only to Python code."""
    try:
        yield
    except RuntimeError as error:
        if "torch.use_deterministic_algorithms(True)" not in str(error):
            raise
        raise UserError(
            f"{str(error).partition(', but')[0]}. Set --trainer.deterministic warn to allow it. "
            "Runs with the same seed may then differ."
        ) from None
