"""A failing exit status for a process that is terminated."""

import signal
from types import FrameType

from lightning.pytorch import Callback, LightningModule, Trainer


class ExitOnSigterm(Callback):
    """Exits with status 143 on SIGTERM, after passing the signal to the other ranks.

    Lightning's handler exits with 0, which a script reads as a finished run. Checkpoints are replaced atomically, so
    an immediate exit leaves them intact.
    """

    def install_handler(self, trainer: Trainer, pl_module: LightningModule) -> None:
        def exit_process(signal_number: int, frame: FrameType | None) -> None:
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            if trainer.strategy.launcher is not None:
                trainer.strategy.launcher.kill(signal.SIGTERM)
            raise SystemExit(128 + signal.SIGTERM)

        signal.signal(signal.SIGTERM, exit_process)
        if trainer.received_sigterm:
            exit_process(signal.SIGTERM, None)

    # These are the first hooks after Lightning has installed its own handler.
    on_train_start = on_validation_start = on_test_start = on_predict_start = install_handler
