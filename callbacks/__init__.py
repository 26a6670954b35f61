"""Lightning callbacks. `DCIModule` adds those that it requires, and `lightning fit` adds the others."""

from dci_lightning.callbacks.calibration import Calibration
from dci_lightning.callbacks.checkpoints import RunCheckpoint
from dci_lightning.callbacks.cuda_graphs import CudaGraphs
from dci_lightning.callbacks.dictionaries import Dictionaries
from dci_lightning.callbacks.evaluator import Evaluator
from dci_lightning.callbacks.loss_check import NonFiniteLossCheck
from dci_lightning.callbacks.loss_logging import EpochLossLogger
from dci_lightning.callbacks.novelty import NoveltyCalibration
from dci_lightning.callbacks.refit import Refit
from dci_lightning.callbacks.resume import ExactResume
from dci_lightning.callbacks.signals import ExitOnSigterm
from dci_lightning.callbacks.stratification import Stratification
from dci_lightning.callbacks.tensorboard import TensorBoardVisualizer

__all__ = [
    "Calibration",
    "CudaGraphs",
    "Dictionaries",
    "EpochLossLogger",
    "Evaluator",
    "ExactResume",
    "ExitOnSigterm",
    "NonFiniteLossCheck",
    "NoveltyCalibration",
    "Refit",
    "RunCheckpoint",
    "Stratification",
    "TensorBoardVisualizer",
]
