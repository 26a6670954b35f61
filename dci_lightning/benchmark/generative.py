"""The generative model against TRL and `generate`, on samples of whole images, with an empty feature cache."""

import json
import os
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer

from dci_lightning.benchmark.generative_references import BATCH_SIZE, time_generate, time_trl
from dci_lightning.benchmark.processes import run_measurements
from dci_lightning.benchmark.timers import Timing, build_untrained_experiment, get_peak_gigabytes, read_clock
from dci_lightning.data.records import Record
from dci_lightning.datamodules.samplers import create_evaluation_batches, group_indices_by_image
from dci_lightning.models.base.batches import iterate_batches
from dci_lightning.training import hardware
from dci_lightning.training.experiment import DCICLI
from dci_lightning.training.fit import fit
from dci_lightning.utils.errors import require

OVERLAY = "--config=experiments/overlays/vlm_small.yaml"
EPOCH_COUNT = 3
# With it, the untrained model's answers are about as short as a trained one's.
SHORT_ANSWER_PROMPT = "{question}\nGive a very brief answer."


def measure_generative(training: list[str], testing: list[str], options: Sequence[str] = ()) -> dict[str, Any]:
    """`training` and `testing` describe the data, and `options` override the overlay."""
    require(find_spec("trl"), "The generative benchmark requires TRL. Run `pip install trl`.")
    scale = 8 if torch.cuda.is_available() else 1
    experiment = DCICLI("fit", [*training, OVERLAY, *options])
    settings, records = experiment.model.settings.generative, experiment.datamodule.get_records("train")
    grouped = sample_images(records, 4 * BATCH_SIZE * scale)
    single = list({record.image_hash: record for record in records}.values())[: BATCH_SIZE * scale]
    questions = sample_images(DCICLI("test", testing).datamodule.get_records("test"), 4 * BATCH_SIZE * scale)
    asked = questions[:: max(1, len(questions) // (BATCH_SIZE * scale))][: BATCH_SIZE * scale]
    calls = {
        "trl": (time_trl, settings, grouped, scale // 2, 2 * scale),
        "fit": (time_fit, grouped, options),
        "fit_single": (time_fit, single, options),
        "generate": (time_generate, replace(settings, prompt=SHORT_ANSWER_PROMPT), asked),
        "test": (time_test, questions, options),
    }
    measured = {name: runs[0] for name, runs in run_measurements(calls.items()).items()}
    seconds = {name: timing["seconds"] for name, timing in measured.items()}
    return {
        "vlm_training_speedup": seconds["trl"] / seconds["fit"],
        "vlm_training_speedup_with_one_question_per_image": seconds["trl"] / seconds["fit_single"],
        "vlm_answering_speedup": seconds["generate"] / seconds["test"],
        "vlm_peak_memory_share": measured["fit"]["gigabytes"] / measured["trl"]["gigabytes"],
        "vlm_peak_memory_share_with_one_question_per_image": (
            measured["fit_single"]["gigabytes"] / measured["trl"]["gigabytes"]
        ),
        "vlm_questions_per_training_image": len(grouped) / len(group_indices_by_image(grouped)),
        "vlm_questions_per_test_image": len(questions) / len(group_indices_by_image(questions)),
        "vlm_measurements": measured,
    }


def sample_images(records: Sequence[Record], question_count: int) -> list[Record]:
    """About `question_count` questions, from images at evenly spaced quantiles of the number of questions."""
    groups = sorted(group_indices_by_image(records), key=len)
    count = min(len(groups), max(1, round(question_count * len(groups) / len(records))))
    return [records[i] for number in range(count) for i in groups[(2 * number + 1) * len(groups) // (2 * count)]]


def _prepare_run(directory: str, records: Sequence[Record], options: Sequence[str]) -> list[str]:
    """Return the options for a table of `records`, and point this process at an empty feature cache."""
    os.environ["XDG_CACHE_HOME"] = directory
    rows = ({"image": str(r.image), "question": r.question, "answer": r.answer, "split": "train"} for r in records)
    (table := Path(directory, "sample.jsonl")).write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    data = ["--config=experiments/table.yaml", f"--data.table={table}", "--data.train_on_validation=true"]
    trainer = ["--trainer.devices=1", f"--trainer.default_root_dir={directory}", "--trainer.enable_progress_bar=false"]
    return [*data, OVERLAY, "--model.network.prototypes=8", *trainer, *options]


class _FitTimer(Callback):
    """From before the images are encoded until the last step."""

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self.start_time, self.question_count = read_clock(), 0

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        self.seconds, self.question_count = read_clock() - self.start_time, self.question_count + len(batch.records)


def time_fit(records: Sequence[Record], options: Sequence[str]) -> Timing:
    """Seconds for each question of each epoch."""
    with tempfile.TemporaryDirectory() as directory:
        args = [*_prepare_run(directory, records, options), f"--trainer.max_epochs={EPOCH_COUNT}"]
        fit(DCICLI("fit", args), callbacks=[timer := _FitTimer()])
    return {"seconds": timer.seconds / timer.question_count, "gigabytes": get_peak_gigabytes()}


def time_test(records: Sequence[Record], options: Sequence[str]) -> Timing:
    """Seconds for each question, with the images' encoding."""
    with tempfile.TemporaryDirectory() as directory:
        args = [*_prepare_run(directory, records, options), f"--model.generative.prompt={SHORT_ANSWER_PROMPT}"]
        experiment = build_untrained_experiment("test", args)
        model, sample = experiment.model.model.eval(), experiment.datamodule.get_records("train")
        hardware.reuse_freed_memory()
        start_time = read_clock()
        with torch.no_grad():
            for batch in iterate_batches(
                model, ([sample[i] for i in rows] for rows in create_evaluation_batches(sample))
            ):
                model.predict_answers(model.infer(batch.inputs), batch.records)
        return {"seconds": (read_clock() - start_time) / len(records)}
