"""The benchmark's measurements of the paper's model."""

import resource
import sys
import time
from collections.abc import Iterator, Sequence
from itertools import chain, islice, repeat
from pathlib import Path
from typing import Any, Literal, cast

import torch
from lightning.pytorch import Callback, LightningModule, Trainer

from dci_lightning.benchmark import reference_loops
from dci_lightning.callbacks import RunCheckpoint
from dci_lightning.datamodules.samplers import ImageGroupedSampler
from dci_lightning.models.base import read_pixels
from dci_lightning.models.base.batches import move_batch
from dci_lightning.models.causal.dictionaries import Dictionary
from dci_lightning.models.fusion.batch import LabeledBatch
from dci_lightning.models.fusion.collator import collate_uncached
from dci_lightning.models.fusion.model import DCI
from dci_lightning.training.experiment import DCICLI
from dci_lightning.training.fit import fit
from dci_lightning.training.hardware import reuse_freed_memory

Timing = dict[str, float]


def read_clock() -> float:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


def get_peak_gigabytes() -> float:
    if torch.cuda.is_available():
        return torch.cuda.max_memory_allocated() / 1e9
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9


def _time_steps(steps: Iterator[None], warmup_steps: int, step_count: int) -> Timing:
    list(islice(steps, warmup_steps))
    start_time = read_clock()
    completed_count = len(list(islice(steps, step_count)))
    return {"seconds": (read_clock() - start_time) / completed_count, "gigabytes": get_peak_gigabytes()}


def build_untrained_experiment(command: str, args: Sequence[str]) -> DCICLI:
    """The model is on its device, with random dictionaries: their contents do not affect the time."""
    experiment = DCICLI(command, list(args))
    experiment.model.build(experiment.datamodule)
    for module in experiment.model.modules():
        if isinstance(module, Dictionary):
            module.initialize(torch.randn_like(module.entries))
    experiment.model.to(experiment.create_trainer(experiment.root_directory).strategy.root_device)
    return experiment


class _StepTimer(Callback):
    """Excludes the time between epochs, in which checkpoints are written."""

    def __init__(self, warmup_steps: int) -> None:
        self.warmup_steps = warmup_steps
        self.timestamps: list[float] = []
        self.excluded_seconds = 0.0

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.excluded_seconds -= read_clock()

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.excluded_seconds += read_clock()

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        if trainer.global_step in (self.warmup_steps, trainer.max_steps):
            self.timestamps.append(read_clock() - self.excluded_seconds)


def time_fit(args: Sequence[str], warmup_steps: int, step_count: int) -> Timing:
    """`lightning fit` itself: loading, the step, the dictionary update, callbacks and logging."""
    limits = [f"--trainer.max_steps={warmup_steps + step_count}", "--trainer.limit_val_batches=0"]
    fit(DCICLI("fit", [*args, *limits]), callbacks=[timer := _StepTimer(warmup_steps)])
    return {"seconds": (timer.timestamps[1] - timer.timestamps[0]) / step_count, "gigabytes": get_peak_gigabytes()}


def time_whole_run(args: Sequence[str], directory: Path) -> Timing:
    """One stage of `lightning fit` after its imports, and the part of it that writes checkpoints."""
    start_time = read_clock()
    fit(experiment := DCICLI("fit", [*args, "--refit=false", "--trainer.profiler=simple"]), directory)
    durations = experiment.trainer.profiler.recorded_durations  # type: ignore[attr-defined]
    checkpoint_seconds = sum(sum(values) for name, values in durations.items() if RunCheckpoint.__name__ in name)
    return {"seconds": read_clock() - start_time, "checkpoint_seconds": checkpoint_seconds}


def time_reference_training(args: Sequence[str], warmup_steps: int, step_count: int, is_optimized: bool) -> Timing:
    experiment = build_untrained_experiment("fit", [*args, "--trainer.deterministic=false"])
    steps = reference_loops.run_training_steps(
        experiment.model, experiment.datamodule.get_records("train"), is_optimized
    )
    return _time_steps(steps, warmup_steps, step_count)


def time_bare_training(
    args: Sequence[str], warmup_steps: int, step_count: int, mode: Literal["cached", "uncached", "head"]
) -> Timing:
    """Our batches, model and optimizer with no Trainer.

    With `uncached`, frozen encoders run in every step. With `head`, only the network after the encoders runs.
    """
    experiment = build_untrained_experiment("fit", args)
    module, data, precision = experiment.model, experiment.datamodule, experiment.trainer.precision_plugin
    reuse_freed_memory()
    model, records, collator = cast(DCI, module.model), data.get_records("train"), module.get_collator("train")
    optimizer = torch.optim.AdamW([p for p in module.parameters() if p.requires_grad], fused=True)
    sampler = ImageGroupedSampler(records, data.training_batch_size, data.questions_per_image, seed=0)

    def load_batch(indices: list[int]) -> LabeledBatch:
        batch = collator([records[index] for index in indices])
        if mode == "uncached":
            pixels = read_pixels({r.image_hash: r.image for r in batch.records}.values(), model.image_size)
            batch = collate_uncached(model, batch.records, pixels, batch.inputs.image_indices)
        return move_batch(batch, module.device)

    def run_steps() -> Iterator[None]:
        batches: Iterator[LabeledBatch] = map(load_batch, chain.from_iterable(repeat(sampler)))
        for batch in repeat(_encode_batch(model, next(batches))) if mode == "head" else batches:
            with precision.forward_context():
                output = model(batch.inputs)
                loss, _ = module.objective(output, batch)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            model.update_dictionaries(batch, output, lambda rows: rows, has_stepped=True)
            yield

    return _time_steps(run_steps(), warmup_steps, step_count)


@torch.no_grad()
def _encode_batch(model: DCI, batch: LabeledBatch) -> LabeledBatch:
    inputs = batch.inputs
    questions = model.text(inputs.questions, inputs.question_mask)
    return batch._replace(inputs=inputs._replace(images=model.vision(inputs.images), questions=questions))


def time_test(args: Sequence[str]) -> Timing:
    experiment = build_untrained_experiment("test", args)
    start_time = read_clock()
    experiment.trainer.test(experiment.model, datamodule=experiment.datamodule, verbose=False)
    return {"seconds": read_clock() - start_time}


def time_plain_evaluation(args: Sequence[str], step_count: int) -> Timing:
    """Every batch is the same work, so `step_count` of them are timed and scaled to the test split."""
    experiment = build_untrained_experiment("test", [*args, "--trainer.deterministic=false"])
    records = experiment.datamodule.get_records("test")
    timing = _time_steps(reference_loops.run_evaluation_steps(experiment.model, records), 1, step_count)
    return {"seconds": timing["seconds"] * len(records) / reference_loops.BATCH_SIZE}
