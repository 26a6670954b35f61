"""The strata of the declared or discovered confounders, and the estimator that adjusts for them."""

import logging
from collections.abc import Sequence
from functools import partial
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor
from torch.optim import Optimizer

from dci_lightning.callbacks.evaluator import Evaluator
from dci_lightning.callbacks.task import DCITask, count_scheduled_steps, get_task
from dci_lightning.confounding.appearance import Appearance, discover_strata
from dci_lightning.confounding.erasure import erase_strata
from dci_lightning.confounding.estimators import ESTIMATORS, Estimator
from dci_lightning.confounding.strata import Propensities, get_declared_strata
from dci_lightning.data.records import Record
from dci_lightning.models.loss import AnswerLoss
from dci_lightning.utils.errors import require

log = logging.getLogger(__name__)

MIN_OVERLAP = 0.5


class Stratification(Callback):
    """Prepares `network.estimator`, and gives `evaluator` the weights of `val/balanced`. It must follow `Dictionaries`.

    Attributes:
        discovered_strata: By record id. Empty if none were found, and None before the search.
    """

    def __init__(self, evaluator: Evaluator) -> None:
        self.evaluator = evaluator
        self.estimator: Estimator | None = None
        self.discovered_strata: dict[str, str] | None = None
        self.estimator_state: dict[str, Tensor] = {}
        self.step_count = 0

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        task, self.estimator, self.evaluator.weights = get_task(pl_module), None, {}
        assert task.data is not None
        model, train, val = task.model, task.data.get_records("train"), task.data.splits.get("val", [])
        estimator_class = ESTIMATORS.get(model.settings.network.effective_estimator)
        strata = dict(zip((record.id for record in train + val), get_declared_strata(train + val), strict=True))
        if estimator_class and model.settings.network.discover_strata and not any(strata.values()):
            if self.discovered_strata is None:
                self.discovered_strata = trainer.strategy.broadcast(_discover(task, train, val))
            strata |= self.discovered_strata
        if not (train[0].confounders or any(strata.values())):
            return
        propensities = Propensities(train, [strata[record.id] for record in train], model.answers)
        _report_overlap(propensities, is_declared=not self.discovered_strata)
        self.evaluator.weights = {r.id: propensities.compute_weight(r, strata[r.id], is_training=False) for r in val}
        if estimator_class is None:
            return
        weights = {r.id: propensities.compute_weight(r, strata[r.id], is_training=True) for r in train}
        strength = model.settings.network.estimator_strength
        self.estimator = estimator_class(
            train, strata, weights, propensities, model.lexicon, strength, task.gather_rows, self.estimator_state
        )
        # A fully trainable encoder's features would leave the erased directions. A resumed run has its own.
        can_erase = model.vision.is_cached and len(propensities.indices) > 1 and trainer.ckpt_path is None
        if can_erase and estimator_class is ESTIMATORS["stratified"]:
            erase_strata(model, task.get_collator("train"), train, strata, weights)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.step_count = count_scheduled_steps(trainer)

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.estimator, self.discovered_strata, self.estimator_state = None, None, {}

    def _get_progress(self, trainer: Trainer) -> float:
        return trainer.global_step / self.step_count if self.step_count else 0.0

    def get_answer_loss(self, trainer: Trainer, records: Sequence[Record]) -> AnswerLoss | None:
        return partial(self.estimator.compute_loss, records, self._get_progress(trainer)) if self.estimator else None

    def on_before_optimizer_step(self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer) -> None:
        if self.estimator and self.estimator.trains_only_decoder(self._get_progress(trainer)):
            for parameter in set(pl_module.parameters()) - set(get_task(pl_module).model.network.decoder.parameters()):
                parameter.grad = None

    def state_dict(self) -> dict[str, Any]:
        return {"discovered_strata": self.discovered_strata, "estimator": self.estimator_state}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.discovered_strata, self.estimator_state = state_dict["discovered_strata"], state_dict["estimator"]


def _discover(task: DCITask, train: list[Record], val: list[Record]) -> dict[str, str]:
    appearance = Appearance.compute(task.model, task.get_collator("train"))
    dictionary = discover_strata(train, appearance)
    if dictionary is None or not dictionary.is_confounder:
        return {}
    log.info(
        f"Two kinds of image appearance explain {dictionary.explained_variance:.0%} of an answer's variance, whatever "
        "the question. Training adjusts for them, unless --model.network.discover_strata is false."
    )
    strata = dictionary.assign_strata(appearance, train)
    strata += dictionary.assign_strata(Appearance.compute(task.model, task.get_collator("val")), val) if val else []
    return dict(zip((record.id for record in train + val), strata, strict=True))


def _report_overlap(propensities: Propensities, is_declared: bool) -> None:
    if (stratum_count := len(propensities.indices)) == 1:
        if name := next(iter(propensities.indices)):
            log.warning(f"Every training question has {name}, so there is nothing to adjust for.")
        return
    require(
        propensities.overlap > 0 or not is_declared,
        "No training answer occurs in more than one stratum of --data.confounder_columns, so the confounder's effect "
        "cannot be separated from the image's. Add data with other combinations, or remove the columns.",
    )
    message = f"{stratum_count} strata. Overlap: {propensities.overlap:.0%} of the training questions have an answer"
    level = logging.INFO if propensities.overlap >= MIN_OVERLAP else logging.WARNING
    log.log(level, f"{message} that occurs in more than one. The others cannot be adjusted.")
