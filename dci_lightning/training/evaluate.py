"""`lightning validate` and `test`."""

import logging
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import chain
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, Trainer

from dci_lightning.checkpoints.refit_status import describe_unfinished_refit
from dci_lightning.checkpoints.serialization import SELECTED_NAME, Checkpoint, get_run_directory
from dci_lightning.data.records import Record, merge_validation
from dci_lightning.data.source import RecordSource
from dci_lightning.evaluation.baselines import predict_question_only
from dci_lightning.evaluation.coverage import describe_coverage, measure_coverage
from dci_lightning.evaluation.predictions import PREDICTIONS_NAME, Predictions, format_predictions, hash_scored_rows
from dci_lightning.evaluation.provenance import Provenance, check_overlap
from dci_lightning.evaluation.result_files import describe_location, format_json, write_results
from dci_lightning.evaluation.roc_curves import ROC_NAME, draw_roc_curves
from dci_lightning.evaluation.scoring import is_correct, score_predictions
from dci_lightning.evaluation.terminal import describe_question_only, format_scores
from dci_lightning.inference.answer_files import describe_answer
from dci_lightning.module import DCIModule
from dci_lightning.training import hardware
from dci_lightning.training.experiment import DCICLI, REPORTING_DATA_SETTINGS
from dci_lightning.training.run_directory import FORMAT, read_config
from dci_lightning.training.zero_shot import write_zero_shot_run
from dci_lightning.utils.errors import UserError

log = logging.getLogger(__name__)


def find_newest_checkpoint(experiment: DCICLI) -> Path:
    """Return the best.ckpt of the latest run with the experiment's model, data and seed. A zero-shot one is created."""

    def get_identity(settings: dict[str, Any]) -> list[Any]:
        model = settings["model"] | {"optimizer": settings["model"]["optimizer"] | {"previous_schedules": None}}
        data = {k: v for k, v in settings["data"]["init_args"].items() if k not in REPORTING_DATA_SETTINGS}
        return [
            model,
            settings["data"]["class_path"],
            data,
            *map(settings.get, ("seed_everything", "init_from", "refit")),
        ]

    root, expected = experiment.root_directory, get_identity(experiment.settings)
    for path in sorted(root.glob("*/best.ckpt"), key=lambda path: -path.stat().st_mtime):
        # Another program's directory under the same root is not a candidate.
        with suppress(OSError, UserError, KeyError, TypeError):
            if get_identity(experiment.fill_defaults(read_config(path.parent))) == expected:
                return path
    if experiment.model.settings.generative.zero_shot:
        return write_zero_shot_run(experiment) / "best.ckpt"
    raise UserError(f"No run under {root} has these settings. Train one with `lightning fit`, or give --ckpt_path.")


def open_checkpoint(experiment: DCICLI) -> tuple[Checkpoint, Path]:
    """Return the command's checkpoint, and the directory for its results."""
    checkpoint = Checkpoint.open(experiment.config.ckpt_path or find_newest_checkpoint(experiment))
    if experiment.command == "validate" and (selected_path := checkpoint.path.with_name(SELECTED_NAME)).is_file():
        stage = checkpoint.load_provenance().stages[-1]
        if stage.is_refit and stage.matches(experiment.datamodule):
            log.warning(f"{checkpoint.path} was refitted on this validation split, so {SELECTED_NAME} is scored.")
            checkpoint = Checkpoint.open(selected_path)
    encoders = checkpoint.settings.describe_encoders()
    log.info(f"Checkpoint: {checkpoint.path}, with its own model settings ({encoders['vision']}, {encoders['text']})")
    if notice := describe_unfinished_refit(checkpoint):
        log.warning(notice)
    return checkpoint, Path(experiment.config.output or get_run_directory(checkpoint.path)).expanduser()


@contextmanager
def create_evaluation_trainer(experiment: DCICLI, *callbacks: Callback) -> Iterator[Trainer]:
    with tempfile.TemporaryDirectory() as directory:
        yield experiment.create_trainer(Path(directory), callbacks)


def get_own_training_records(provenance: Provenance, data: RecordSource) -> list[Record]:
    """Return the records of `data` that the checkpoint was trained on, or none if it was trained on other data."""
    if "train" not in data.splits or not (stage := provenance.stages[-1]).matches(data):
        return []
    return (merge_validation(data.splits) if stage.is_refit else data.splits)["train"]


def evaluate(experiment: DCICLI) -> None:
    """`validate` and `test`."""
    data, split = experiment.datamodule, "val" if experiment.command == "validate" else "test"
    checkpoint, directory = open_checkpoint(experiment)
    module = DCIModule.load_from_checkpoint(checkpoint)
    overlap = check_overlap(module.provenance, data, split)
    with create_evaluation_trainer(experiment) as trainer:
        getattr(trainer, experiment.command)(module, datamodule=data, verbose=False)
    if not trainer.is_global_zero:
        return

    answers = module.evaluator.answers
    records = [record for record in data.get_records(split) if record.id in answers]
    outputs = [answers[record.id] for record in records]
    predictions = Predictions(records, [a.answer for a in outputs], [a.yes_probability for a in outputs])
    scores, refit_notice = predictions.compute_scores(), describe_unfinished_refit(checkpoint)
    baseline_scores = None
    if train := get_own_training_records(module.provenance, data):
        texts = predict_question_only(train, records)
        baseline_scores = score_predictions(records, texts, intervals="finding_means" in scores)
    metrics: dict[str, Any] = {
        "format": FORMAT,
        "data": data.title,
        "split": split,
        **scores,
        "question_only_accuracy": baseline_scores and baseline_scores["accuracy"]["overall"],
        "coverage": measure_coverage(
            [is_correct(record, answer.answer) for record, answer in zip(records, outputs, strict=True)],
            [answer.confidence for answer in outputs],
            [answer.abstained for answer in outputs],
        ),
        "overlap": overlap.to_dict(),
        "run": get_run_directory(checkpoint.path).resolve().name,
        "checkpoint": checkpoint.path.name,
        "refit_unfinished": refit_notice is not None,
        "epoch": checkpoint.contents["epoch"] + 1,
        "seed": module.provenance.seed,
        "encoders": module.settings.describe_encoders(),
        "hardware": hardware.describe_device(trainer.strategy.root_device),
        "scored_rows": hash_scored_rows(records),
    }
    prefix = "" if split == "test" else "validation_"
    files = {
        PREDICTIONS_NAME: format_predictions(records, map(describe_answer, outputs), chain(*data.splits.values())),
        ROC_NAME: draw_roc_curves(predictions),
        "metrics.json": format_json(metrics),
    }
    archive = write_results(directory, {prefix + name: contents for name, contents in files.items()})
    print(f"\n{data.title}: {split}\n{format_scores(scores)}\n\n{describe_coverage(metrics['coverage'])}")
    if baseline_scores is not None:
        print(describe_question_only(scores, baseline_scores))
    print(f"{overlap.describe()}\n{describe_location(directory, archive)}")
    if refit_notice:
        # Repeated, as the tables scroll the warning out of view.
        print(refit_notice)
