"""Progress that is visible both in a terminal and in a redirected log."""

import logging
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tqdm import tqdm

log = logging.getLogger(__name__)

LOG_INTERVAL_SECONDS = 10.0


@contextmanager
def report_progress(description: str, total: int | None = None) -> Iterator[Callable[[int], object]]:
    """Yield a function that adds to the count of completed items.

    A terminal gets a bar. Otherwise a line is logged at the start and then periodically, even if the count stalls.
    """
    log.info(f"{description}...")
    if sys.stderr.isatty():
        with tqdm(total=total, leave=False, disable=total is None or not log.isEnabledFor(logging.INFO)) as bar:
            yield bar.update
        return
    completed_count, start_time, has_finished = 0, time.monotonic(), threading.Event()

    def add_completed(count: int) -> None:
        nonlocal completed_count
        completed_count += count

    def log_periodically() -> None:
        while not has_finished.wait(LOG_INTERVAL_SECONDS):
            counts = f"{completed_count:,} of {total:,}, " if total and completed_count else ""
            log.info(f"  {counts}{time.monotonic() - start_time:.0f} s elapsed")

    (thread := threading.Thread(target=log_periodically, daemon=True)).start()
    try:
        yield add_completed
    finally:
        has_finished.set()
        thread.join()
