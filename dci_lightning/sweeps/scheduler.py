"""Execution of a sweep's jobs in worker processes, several at a time."""

import multiprocessing
import os
import signal
import sys
import time
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from enum import Enum
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import torch

from dci_lightning.models.base import get_model_class
from dci_lightning.settings import Settings
from dci_lightning.sweeps import worker
from dci_lightning.sweeps.runs import ERROR_NAME, LOG_NAME
from dci_lightning.utils.errors import escape_control_characters
from dci_lightning.utils.files import write_text

# Libraries import these on first use, in every run.
DEFERRED_MODULES = ("torch._dynamo", "torch.utils.tensorboard", "transformers.models.bert.modeling_bert")
STOP_EXIT_CODES = (worker.ExitCode.STOPPED, 128 + signal.SIGTERM, -signal.SIGTERM)


class Job(Protocol):
    @property
    def label(self) -> str: ...

    @property
    def directory(self) -> Path: ...

    @property
    def settings(self) -> dict[str, Any]: ...

    @property
    def is_finished(self) -> bool: ...


class Status(Enum):
    DONE = "done"
    CLAIMED = "running elsewhere"
    STOPPED = "STOPPED before its end"
    FAILED = "FAILED"


class ActiveJob(NamedTuple):
    job: Job
    process: BaseProcess
    slot: int
    start_time: float


def execute_jobs[J: Job](jobs: Sequence[J], target: Callable[[J, int, int], None], slot_count: int) -> Counter[Status]:
    """Call `target(job, slot, thread_count)` in a new process for each unfinished job, and count the outcomes."""
    # Each worker is forked from one process that has already imported what it needs.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([target.__module__, *list_preloaded_modules(job.settings for job in jobs)])
    thread_count = max(1, torch.get_num_threads() // slot_count)
    # Slurm tasks on one node may all see its GPUs.
    first_slot = int(os.environ.get("SLURM_LOCALID", 0)) * slot_count
    queue, free_slots = deque(jobs), list(range(first_slot, first_slot + slot_count))
    active: dict[Any, ActiveJob] = {}
    durations: list[float] = []
    counts: Counter[Status] = Counter()
    try:
        while queue or active:
            while queue and free_slots:
                if not (queued := queue.popleft()).is_finished:
                    slot = free_slots.pop(0)
                    (started := context.Process(target=target, args=(queued, slot, thread_count))).start()
                    active[started.sentinel] = ActiveJob(queued, started, slot, time.monotonic())
            for sentinel in wait(list(active)) if active else []:
                job, process, slot, start_time = active.pop(sentinel)
                process.join()
                free_slots.append(slot)
                counts[status := _record_status(job, process.exitcode)] += 1
                if status is not Status.CLAIMED:
                    durations.append(time.monotonic() - start_time)
                remaining_count = len(queue) + len(active)
                outcome = status.value + f", see {job.directory / LOG_NAME}" * (status is Status.FAILED)
                remaining = estimate_remaining_time(durations, remaining_count, slot_count)
                line = f"[{len(jobs) - remaining_count}/{len(jobs)}] {job.label}: {outcome}; {remaining} left"
                print(escape_control_characters(line), flush=True)
    finally:
        # Checkpoints are replaced atomically, so a killed run resumes from its last one.
        for active_job in active.values():
            active_job.process.kill()
            active_job.process.join()
    return counts


@contextmanager
def exit_on_sigterm() -> Iterator[None]:
    """Raise SystemExit(143) in the block on SIGTERM, so that its `finally` clauses execute."""
    previous_handler = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous_handler)


def list_preloaded_modules(settings: Iterable[dict[str, Any]]) -> list[str]:
    """The encoders' libraries are imported on demand, so the fork server has to be told which ones runs need."""
    models = (Settings.from_dict(values["model"]) for values in settings)
    modules = (module for model in models for module in get_model_class(model).list_deferred_imports(model))
    return list(dict.fromkeys([*DEFERRED_MODULES, *modules]))


def estimate_remaining_time(durations: list[float], remaining_count: int, slot_count: int) -> timedelta:
    """Use the finished jobs' own durations, since the sweep's elapsed time also covers the active ones."""
    return timedelta(seconds=round(sum(durations) / max(len(durations), 1) * remaining_count / slot_count))


def _record_status(job: Job, exit_code: int | None) -> Status:
    if job.is_finished:
        return Status.DONE
    if exit_code == worker.ExitCode.CLAIMED:
        return Status.CLAIMED
    if exit_code in STOP_EXIT_CODES:
        return Status.STOPPED
    if not (job.directory / ERROR_NAME).exists():
        cause = ", perhaps out of memory" * (exit_code == -signal.SIGKILL)
        write_text(job.directory / ERROR_NAME, f"The process exited with code {exit_code} before its end{cause}.")
    return Status.FAILED
