"""Each measurement runs in a fresh process, so that its peak memory is its own."""

import logging
import multiprocessing
from collections import defaultdict
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

from dci_lightning.benchmark import timers
from dci_lightning.utils.logging_config import configure_logging


def run_measurements(calls: Iterable[tuple[str, tuple[Any, ...]]]) -> dict[str, list[timers.Timing]]:
    """`calls` are pairs of a name, and a function with its arguments. A name may repeat."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__])
    measured = defaultdict(list)
    for name, call in calls:
        with ProcessPoolExecutor(1, context) as process:
            measured[name].append(process.submit(_run_quietly, *call).result())
        print(f"{name:<18}{measured[name][-1]['seconds']:8.3f} s", flush=True)
    return measured


def _run_quietly(measure: Callable[..., timers.Timing], *args: Any) -> timers.Timing:
    configure_logging()
    logging.getLogger("dci_lightning").setLevel(logging.WARNING)
    return measure(*args)
