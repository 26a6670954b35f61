"""The strata of the declared or discovered confounders, and the mechanisms that adjust for them."""

import logging
from functools import partial
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor

from dci_lightning.callbacks.discovery import find_strata
from dci_lightning.callbacks.task import DCITask
from dci_lightning.data.records import Record
from dci_lightning.debiasing.erasure import erase_strata
from dci_lightning.debiasing.estimators import Estimator, get_estimator_class
from dci_lightning.debiasing.propensities import Propensities
from dci_lightning.debiasing.strata import get_declared_strata, predicts_answers
from dci_lightning.utils.errors import require

log = logging.getLogger(__name__)

MIN_OVERLAP = 0.5


class Stratification(Callback):
    """Stores the discovered strata and the estimator's state with a run.

    Attributes:
        discovered_strata: By record id, if they are adjusted for. Empty if there are none, and None before the search.
    """

    def __init__(self) -> None:
        self.discovered_strata: dict[str, str] | None = None
        self.estimator_state: dict[str, Tensor] = {}

    def prepare_estimator(self, trainer: Trainer, task: DCITask) -> Estimator | None:
        """Find the strata, and erase them from the image features. Return None if there is nothing to adjust for."""
        assert task.data is not None
        model, train, val = task.model, task.data.get_records("train"), task.data.splits.get("val", [])
        settings, strata = model.settings.network, get_declared_strata(train, val)
        if not any(strata.values()):
            strata |= self._discover_strata(trainer, task, train, val)
        if not (train[0].confounders or any(strata.values()) or "." in settings.estimator):
            return None
        estimator_class = get_estimator_class(settings.effective_estimator)
        estimator = estimator_class(train, strata, settings.estimator_strength, task.all_gather_batch)
        estimator.state = self.estimator_state = estimator.state | self.estimator_state
        _report_overlap(estimator.propensities)
        # A resumed run has its erased directions.
        if settings.has_erasure and len(estimator.propensities.indices) > 1 and trainer.ckpt_path is None:
            _erase_strata(task, estimator, train)
        return estimator

    def _discover_strata(
        self, trainer: Trainer, task: DCITask, train: list[Record], val: list[Record]
    ) -> dict[str, str]:
        if self.discovered_strata is None:
            model, strata = task.model, {}
            is_requested = model.settings.get_effective_settings().get("network.discover_strata")
            state = model.encoder_states.get("vision")
            # A report alone is not worth a pass through a trainable encoder.
            if trainer.is_global_zero and state and (is_requested or state == "frozen"):
                strata = find_strata(model, train, val, Path(trainer.default_root_dir))
            self.discovered_strata = trainer.strategy.broadcast(strata if is_requested else {})
        return self.discovered_strata

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.discovered_strata, self.estimator_state = None, {}

    def state_dict(self) -> dict[str, Any]:
        return {"discovered_strata": self.discovered_strata, "estimator": self.estimator_state}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.discovered_strata, self.estimator_state = state_dict["discovered_strata"], state_dict["estimator"]


def _erase_strata(task: DCITask, estimator: Estimator, train: list[Record]) -> None:
    model = task.model
    if not model.get_image_normalizers() or model.encoder_states["vision"] == "trainable":
        log.warning("The strata are not erased from the image features, as the model has no frozen vision encoder.")
    elif not predicts_answers(train, estimator.strata, [*map(estimator.propensities.get_template_key, train)]):
        log.info("The strata do not predict the answers, so they are not erased from the image features.")
    else:
        iterate_features = partial(model.iterate_image_features, train)
        erase_strata(model.get_image_normalizers(), iterate_features, train, estimator.strata, estimator.weights)


def _report_overlap(propensities: Propensities) -> None:
    if (stratum_count := len(propensities.indices)) == 1:
        if next(iter(propensities.indices)):
            log.warning("Only one stratum has enough training images, so there is nothing to adjust for.")
        return
    require(
        propensities.overlap > 0,
        "No training answer occurs in more than one stratum, so the confounder's effect cannot be separated from the "
        "image's. Add data with other combinations, or unset --data.confounder_columns and discover_strata.",
    )
    message = f"{stratum_count} strata. Overlap: {propensities.overlap:.0%} of the training questions have an answer"
    level = logging.INFO if propensities.overlap >= MIN_OVERLAP else logging.WARNING
    log.log(level, f"{message} that occurs in more than one. The others cannot be adjusted.")
