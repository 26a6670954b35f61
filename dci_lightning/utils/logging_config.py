"""Show the product's messages, and hide the libraries' advice that does not apply to it."""

import logging
import sys
import warnings

from huggingface_hub.utils import disable_progress_bars
from lightning_utilities.core.rank_zero import rank_zero_only

NOT_APPLICABLE = (
    ".*does not have many workers",
    ".*Total length of `list` across ranks is zero",
    ".*is smaller than the logging interval",
    ".*module\\(s\\) in eval mode at the start of training",
    ".*it is recommended to use `Trainer\\(devices=1",
    ".*is recommended to use `self.log\\(.*sync_dist=True",
    ".*ended before the epoch ended and your dataloader is not resumable",
    ".*`isinstance\\(treespec, LeafSpec\\)` is deprecated",
    ".*torch.distributed.nn.functional.all_gather is deprecated",
    ".*Synchronization debug mode is a prototype",
)


def configure_logging() -> None:
    logger = logging.getLogger("dci_lightning")
    logger.handlers = [logging.StreamHandler(sys.stderr)]
    logger.setLevel(logging.INFO if getattr(rank_zero_only, "rank", 0) == 0 else logging.ERROR)
    logger.propagate = False
    for name in ("lightning.pytorch", "lightning.fabric", "lightning.pytorch.utilities.rank_zero"):
        logging.getLogger(name).setLevel(logging.WARNING)
    # transformers copies this setting when it is imported, which takes seconds.
    disable_progress_bars()
    if transformers := sys.modules.get("transformers"):
        transformers.logging.disable_progress_bar()
    for message in NOT_APPLICABLE:
        warnings.filterwarnings("ignore", message=message)
