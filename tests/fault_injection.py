"""Callbacks that inject faults into real runs, or check them from inside."""

import os
import signal
import time
from pathlib import Path

import torch
from lightning.pytorch import Callback


class AssertDictionariesSynchronized(Callback):
    def on_train_batch_end(self, trainer, module, *_):
        copies = module.all_gather_batch(module.model.network.visual_dictionary()[None])
        assert all(torch.equal(copy, copies[0]) for copy in copies)


class InjectNanLoss(Callback):
    def on_train_epoch_start(self, trainer, module):
        if trainer.current_epoch == 1:
            module.objective.conditions.relevance.temperature = 0.0


class RunNondeterministicOperation(Callback):
    def on_train_start(self, trainer, module):
        torch.zeros(2).put_(torch.tensor([0]), torch.ones(1))

    on_test_start = on_train_start


class Interrupted(Exception):
    pass


class InterruptSecondEpoch(Callback):
    epoch_index = 1

    def on_train_batch_start(self, trainer, module, batch, index):
        if trainer.current_epoch == self.epoch_index:
            raise Interrupted


class StopAfterBatch(Callback):
    """Requests a stop as `max_time` does: on every batch from `batch_count` on."""

    def __init__(self, batch_count: int):
        self.remaining_count = batch_count

    def on_train_batch_end(self, trainer, *_):
        self.remaining_count -= 1
        trainer.should_stop |= self.remaining_count <= 0


class SignalSecondEpoch(Callback):
    """Sends rank 0 the signals named in the environment variable TEST_SIGNALS."""

    def on_train_batch_start(self, trainer, module, batch, index):
        if (trainer.current_epoch, index, trainer.global_rank) == (1, 1, 0):
            for name in os.environ.get("TEST_SIGNALS", "").split():
                os.kill(os.getpid(), signal.Signals[name])
                time.sleep(0.1)


class WaitForRequeue(Callback):
    """In a job's first run, rank 0 stops before a step while rank 1 enters it, and waits there in a collective."""

    def on_train_batch_start(self, trainer, module, batch, index):
        if (trainer.current_epoch, index) == (1, 1) and "SLURM_RESTART_COUNT" not in os.environ:
            Path(f"waiting-{trainer.global_rank}").touch()
            if trainer.is_global_zero:
                time.sleep(120)
