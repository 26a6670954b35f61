"""A run directory's configuration, lock and result files."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock, Timeout

from dci_lightning.checkpoints.migrations import migrate_run_config_from_format_1, migrate_run_config_from_format_2
from dci_lightning.utils.errors import UserError, get_first_line, require
from dci_lightning.utils.files import write_text

FORMAT = 3
CONFIG_NAME = "config.yaml"


def write_config(directory: Path, settings: dict[str, Any]) -> None:
    header = f"# dci-lightning run directory, format {FORMAT}\n"
    write_text(directory / CONFIG_NAME, header + yaml.safe_dump(settings, sort_keys=False, allow_unicode=True))


def read_config(directory: Path) -> dict[str, Any]:
    """Return the saved settings in the current format. Settings added since then are absent."""
    path = directory / CONFIG_NAME
    try:
        text = path.read_text(encoding="utf-8")
        config = dict(yaml.safe_load(text))
        version = int(match[1]) if (match := re.match(r"# dci-lightning .*, format (\d+)", text)) else FORMAT
        require(version <= FORMAT, f"{path} has format {version}, from a newer dci-lightning. Upgrade to open it.")
        if version == 1:
            migrate_run_config_from_format_1(config)
        if version == 2:
            migrate_run_config_from_format_2(config)
    except (yaml.YAMLError, KeyError, TypeError, ValueError) as error:
        raise UserError(f"{path} is not a run's configuration: {get_first_line(error)}") from None
    return config


@contextmanager
def lock_run_directory(directory: Path) -> Iterator[None]:
    try:
        lock = FileLock(directory / ".lock", timeout=0).acquire()
    except Timeout:
        raise UserError(f"{directory} is still being trained by another process.") from None
    with lock:
        # A killed process's partial files, and the state that version 0.2 saved before a Slurm requeue. That is from
        # the middle of a step, and Lightning would load it in place of last.ckpt.
        for path in (
            *directory.glob(".*.ckpt.*.partial"),
            *directory.glob(".frozen-*.partial"),
            *directory.glob("hpc_ckpt_*.ckpt"),
        ):
            path.unlink()
        yield
