"""A refit that starts from the selected weights: `init_from` and `refit_from` name the same checkpoint."""

import copy
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from dci_lightning.checkpoints.serialization import Checkpoint
from dci_lightning.training.experiment import DCICLI

# Relative to the selected epoch count and the run's peak rate. A sixth at the whole rate was worse than a repetition.
EPOCH_FACTOR, LEARNING_RATE_FACTOR = 1 / 3, 1 / 2
# Fine-tuning derives this state again for new images. A continuation has too few steps to adapt to that.
RETAINED_STATE = (
    "model.network.visual_dictionary.",
    "model.network.intervention.contexts.",
    "model.network.intervention.gates",
)


def is_continuation(settings: Mapping[str, Any]) -> bool:
    """Whether `settings` refit a checkpoint from its own weights."""
    init_from, refit_from = settings.get("init_from"), settings.get("refit_from")
    return bool(init_from and refit_from) and Path(str(init_from)).resolve() == Path(str(refit_from)).resolve()


def can_continue(experiment: DCICLI) -> bool:
    """Whether the refit of `experiment`'s finished run can start from its selected weights."""
    module, training = experiment.model, experiment.datamodule.get_records("train")
    return (
        experiment.config.continue_refit
        # Another model may not accept the validation split's new answers.
        and not (module.settings.class_path or module.settings.generative.model)
        and module.model.encoder_states == {"vision": "frozen", "text": "frozen"}
        # Erasure and the probe are fitted again on all the data, and findings' operating points are copied. Neither
        # has been validated with the selected weights.
        and not (module.evaluator.weights or any(record.finding for record in training))
        # Another node may not see the checkpoint.
        and experiment.trainer.num_nodes == 1
    )


def get_continuation_settings(settings: dict[str, Any], selected_path: Path) -> dict[str, Any]:
    """Return a refit's `settings` with the selected weights, and a shorter learning-rate schedule of its own."""
    epoch_count = max(1, round((Checkpoint.open(selected_path).contents["epoch"] + 1) * EPOCH_FACTOR))
    optimizer = settings["model"]["optimizer"]
    optimizer = optimizer | {"lr": optimizer["lr"] * LEARNING_RATE_FACTOR, "previous_schedules": None}
    return settings | {
        "init_from": str(selected_path),
        "model": settings["model"] | {"optimizer": optimizer},
        "trainer": settings["trainer"] | {"max_epochs": epoch_count, "max_steps": -1},
    }


def build_refit_from_weights(experiment: DCICLI) -> None:
    """Build the module of an experiment that has both `refit_from` and `init_from`."""
    module, data, init_from = experiment.model, experiment.datamodule, experiment.config.init_from
    # `build` checks the overlap of a validation split, which a refit lacks.
    (view := copy.copy(data)).splits = {"val": []} | data.splits
    module.build(view, init_from)
    module.provenance.stages.pop()
    if is_continuation(experiment.settings):
        # The refit's stage has all the rows of the selected one.
        module.provenance.stages.pop()
        weights = Checkpoint.open(init_from).weights
        module.load_state_dict({key: weights[key] for key in weights if key.startswith(RETAINED_STATE)}, strict=False)
    module.provenance.add_stage(data)
