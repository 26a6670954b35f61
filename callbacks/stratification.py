"""The strata of the declared or discovered confounders, and the mechanisms that adjust for them."""

import logging
from functools import partial
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor

from dci_lightning.callbacks.discovery import find_strata
from dci_lightning.callbacks.task import DCITask, get_task
from dci_lightning.data.records import Record
from dci_lightning.debiasing.erasure import erase_strata
from dci_lightning.debiasing.estimators import Estimator, StratifiedEstimator, get_estimator_class
from dci_lightning.debiasing.probe import fit_probe, select_rows
from dci_lightning.debiasing.propensities import Propensities
from dci_lightning.debiasing.strata import get_declared_strata, predicts_answers
from dci_lightning.models.base import VQAModel
from dci_lightning.models.base.precision import use_float32
from dci_lightning.utils.errors import require

log = logging.getLogger(__name__)

MIN_OVERLAP = 0.5
# After erasure the network cannot learn all of a stratum's effect, so the whole offset would overcorrect.
ERASED_OFFSET_SHARE = 0.5
# For a trainable encoder, whose erasure is fitted again in each epoch.
MAX_ERASURE_IMAGES = 1024


class Stratification(Callback):
    """Stores the discovered strata and the estimator's state with a run.

    Attributes:
        discovered_strata: By record id, if they are adjusted for. Empty if there are none, and None before the search.
    """

    def __init__(self) -> None:
        self.discovered_strata: dict[str, str] | None = None
        self.estimator_state: dict[str, Tensor] = {}
        # Set while the strata predict the answers and a trainable encoder's features keep changing.
        self.refitted_estimator: Estimator | None = None

    def prepare_estimator(self, trainer: Trainer, task: DCITask) -> Estimator | None:
        """Find the strata, and fit the erasure and the probe. Return None if there is nothing to adjust for."""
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
        if isinstance(estimator, StratifiedEstimator):
            is_erased = settings.has_erasure and model.encoder_states.get("vision") in ("frozen", "partly frozen")
            default_share = ERASED_OFFSET_SHARE if is_erased else 1.0
            estimator.offset_share = default_share if settings.offset_share is None else settings.offset_share
        _report_overlap(estimator.propensities)
        if (settings.has_erasure or settings.has_probe) and len(estimator.propensities.indices) > 1:
            self._prepare_features(trainer, model, estimator)
        return estimator

    def _prepare_features(self, trainer: Trainer, model: VQAModel, estimator: Estimator) -> None:
        train, state = [*estimator.records.values()], model.encoder_states.get("vision")
        if state is None:
            log.warning(f"{type(model).__name__} exposes no image features, so it has neither erasure nor a probe.")
        elif not predicts_answers(train, estimator.strata, [*map(estimator.propensities.get_template_key, train)]):
            log.info("The strata do not predict the answers, so there is neither erasure nor a probe.")
        else:
            self.refitted_estimator = None if state == "frozen" else estimator
            # A resumed run has both in its weights.
            if trainer.ckpt_path is None:
                _erase_strata(model, estimator)
                if state == "frozen":
                    _fit_probe(model, estimator)

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        model = get_task(pl_module).model
        if self.refitted_estimator and model.encoder_states["vision"] == "trainable" and trainer.current_epoch:
            _erase_strata(model, self.refitted_estimator)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.refitted_estimator and not trainer.sanity_checking:
            _fit_probe(get_task(pl_module).model, self.refitted_estimator)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if (data := get_task(pl_module).data) is not None and "val" not in data.splits:
            self.on_validation_start(trainer, pl_module)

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
        self.discovered_strata, self.estimator_state, self.refitted_estimator = None, {}, None

    def state_dict(self) -> dict[str, Any]:
        return {"discovered_strata": self.discovered_strata, "estimator": self.estimator_state}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.discovered_strata, self.estimator_state = state_dict["discovered_strata"], state_dict["estimator"]


def _erase_strata(model: VQAModel, estimator: Estimator) -> None:
    if not model.settings.network.has_erasure:
        return
    require(model.get_image_normalizers(), f"{type(model).__name__} has no image normalizers. Set erasure to false.")
    records = [*estimator.records.values()]
    if model.encoder_states["vision"] == "trainable":
        image_hashes = set(sorted({record.image_hash for record in records})[:MAX_ERASURE_IMAGES])
        records = [record for record in records if record.image_hash in image_hashes]
    iterate_features = partial(model.iterate_image_features, records)
    erase_strata(model.get_image_normalizers(), iterate_features, records, estimator.strata, estimator.weights)


def _fit_probe(model: VQAModel, estimator: Estimator) -> None:
    if model.settings.network.has_probe and (rows := select_rows([*estimator.records.values()])):
        with use_float32(model.device):
            probe = fit_probe(rows, estimator.strata, estimator.weights, model.iterate_image_features(rows))
        model.readout.set_tensors(**probe._asdict())
        if not len(model.readout.blend):
            # Until validation data says otherwise.
            model.readout.set_tensors(blend=torch.tensor([0.0, 1.0]))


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
    log.log(level, f"{message} that occurs in more than one, and so can be adjusted.")
