"""Resolution of the configuration files that a command line names or implies."""

import argparse
import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import NamedTuple, NoReturn

from jsonargparse import ArgumentParser

from dci_lightning import experiments
from dci_lightning.training.run_directory import CONFIG_NAME, read_config
from dci_lightning.training.trusted_classes import require_trusted_classes
from dci_lightning.utils.errors import UserError, get_first_line, require

EXPERIMENTS_DIRECTORY = Path(experiments.__file__).resolve().parent
TABLE_SETTINGS = ("table", "train_table", "val_table", "test_table")


class ResolvedArguments(NamedTuple):
    """`name` prefixes a new run's directory. It is empty if the command line has no configuration."""

    args: list[str]
    name: str


class ConciseParser(ArgumentParser):
    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        """Omit the pages of usage that would hide the message."""
        raise UserError(f"{message.strip()}\nSee `{self.prog} --help` for the settings.")


@contextmanager
def convert_configuration_errors(*error_types: type[Exception]) -> Iterator[None]:
    """The parser wraps a constructor's exception in pages about types."""
    caught_types: tuple[type[Exception], ...] = (ImportError, ValueError, *error_types)
    try:
        yield
    except caught_types as error:
        cause: BaseException | None = error
        while cause is not None and not isinstance(cause, UserError | ImportError):
            cause = cause.__cause__ or cause.__context__
        if isinstance(cause, ImportError):
            raise UserError(f"The settings require a package that is not installed: {cause}") from None
        raise cause or UserError(get_first_line(error)) from None


def locate_config(name: str | Path) -> Path:
    """Return the local file, or else the packaged configuration with that path."""
    path = Path(name).expanduser()
    packaged = EXPERIMENTS_DIRECTORY.joinpath(*path.parts[1:]) if path.parts[:1] == ("experiments",) else path
    for candidate in (path, packaged):
        if candidate.is_file():
            return candidate
    known = ", ".join(sorted(f"experiments/{file.name}" for file in EXPERIMENTS_DIRECTORY.glob("*.yaml")))
    raise UserError(f"{name} is not a file. The shipped experiments are {known}.")


def resolve_arguments(command: str, args: list[str]) -> ResolvedArguments:
    """Put the configurations first, so that an option always overrides a file.

    With no --config, `fit --ckpt_path` implies the run's config.yaml. Otherwise a table implies table.yaml, and a
    checkpoint implies its run's data settings. `--init_from` supplies the default model settings.
    `--refit_from` implies its run's config.yaml, and `train_on_validation`.
    """
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, prog="lightning")
    parser.add_argument("-c", "--config", action="append", default=[])
    named, options = parser.parse_known_args(args)
    for name in ("--ckpt_path", "--init_from", "--refit_from"):
        parser.add_argument(name)
    table_options = (f"--data.{prefix}{name}" for prefix in ("", "init_args.") for name in TABLE_SETTINGS)
    parser.add_argument(*table_options, dest="table")
    hints = parser.parse_known_args(options)[0]
    paths = [locate_config(name) for name in named.config]

    if hints.refit_from:
        options.insert(0, "--config=" + json.dumps({"data": {"init_args": {"train_on_validation": True}}}))

    checkpoint_path = hints.ckpt_path or hints.refit_from
    if checkpoint_path or hints.init_from:
        # Imported late, as it imports the models.
        from dci_lightning.checkpoints.serialization import Checkpoint, get_run_directory
    directory = checkpoint_path and get_run_directory(Path(checkpoint_path).expanduser())
    if not paths and directory and (directory / CONFIG_NAME).is_file() and (command == "fit" or not hints.table):
        config = read_config(directory)
        # A run's Trainer settings describe its machine, so evaluation takes only the data settings.
        config = config if command == "fit" else {"data": config.get("data")}
        require_trusted_classes(config, directory / CONFIG_NAME)
        name = "resumed" if hints.ckpt_path else f"{directory.resolve().name}-refit"
        return ResolvedArguments([f"--config={json.dumps(config)}", *options], name)

    if not paths and hints.table:
        paths = [locate_config("experiments/table.yaml")]
    if not paths and checkpoint_path and not any(option.startswith(("--data", "--help", "-h")) for option in options):
        path = Checkpoint.open(checkpoint_path).path
        raise UserError(f"{path} has no {CONFIG_NAME} beside it. Name the data with --config or --data.table.")
    require(
        paths or any(arg.startswith(("--data", "--print_config", "--help", "-h")) for arg in options),
        f"Name an experiment, as in `lightning {command} --config experiments/phantom.yaml`.",
    )
    configs = [str(path) for path in paths]
    if hints.init_from and command == "fit":
        settings = Checkpoint.open(hints.init_from).settings.with_previous_schedules(None).without_classes()
        configs.insert(0, json.dumps({"model": asdict(settings)}))
    return ResolvedArguments([*(f"--config={config}" for config in configs), *options], "-".join(p.stem for p in paths))
