"""A run directory for a generative model that is used with no training."""

import atexit
import logging
import shutil
import tempfile
from pathlib import Path

import lightning

from dci_lightning.callbacks.checkpoints import AtomicCheckpointIO
from dci_lightning.checkpoints.serialization import add_metadata
from dci_lightning.training import hardware
from dci_lightning.training.experiment import DCICLI
from dci_lightning.training.run_directory import write_config
from dci_lightning.utils.files import create_numbered_directory

log = logging.getLogger(__name__)


def write_zero_shot_run(experiment: DCICLI, directory: Path | None = None) -> Path:
    """Return the run directory. Its best.ckpt names the base model, and works with every command."""
    (module := experiment.model).build(experiment.datamodule)
    if hardware.get_global_rank():
        directory = Path(tempfile.mkdtemp())
        atexit.register(shutil.rmtree, directory, ignore_errors=True)
    directory = directory or create_numbered_directory(experiment.root_directory, f"{experiment.name}-")
    contents = {"epoch": -1, "pytorch-lightning_version": lightning.__version__, "state_dict": module.state_dict()}
    add_metadata(contents, module.model, module.provenance)
    write_config(directory, experiment.settings)
    AtomicCheckpointIO().save_checkpoint(contents, directory / "best.ckpt")
    log.info(f"Run directory: {directory}")
    return directory
