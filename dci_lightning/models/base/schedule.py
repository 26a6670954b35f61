"""The learning-rate schedule: a linear warm-up, then a linear decay to zero."""

import math
from dataclasses import dataclass

from dci_lightning.settings import OptimizerSettings


def get_schedule_limits(max_epochs: int | None, max_steps: int) -> tuple[int, int]:
    """Return the epoch and step limits that the schedule spans, with -1 for no limit.

    With an epoch limit, `max_steps` only interrupts the run, so a resumed run continues on the same schedule.
    """
    return (-1, max_steps) if max_epochs in (None, -1) else (max_epochs, -1)


@dataclass(frozen=True)
class LinearSchedule:
    """Maps an optimizer step to a multiplier of the peak learning rate. With no limit, the multiplier is 1."""

    settings: OptimizerSettings
    steps_per_epoch: int
    limits: tuple[int, int]

    def compute_multiplier(self, step: int) -> float:
        earlier = (limits for end_step, *limits in self.settings.previous_schedules or () if step < end_step)
        max_epochs, max_steps = next(earlier, self.limits)
        total = min((count for count in (max_epochs * self.steps_per_epoch, max_steps) if count > 0), default=math.inf)
        if total == math.inf:
            return 1.0
        warmup_steps = max(1, round(self.settings.warmup * total))
        return min((step + 1) / warmup_steps, max(0, total - step) / max(1, total - warmup_steps))
