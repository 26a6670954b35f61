"""The `lightning` and `dci` programs. Each command imports what it needs, so `--help` is instant."""

import gc
import sys
from collections.abc import Sequence
from itertools import islice
from pkgutil import resolve_name
from typing import Any

from jsonargparse import ArgumentParser

from dci_lightning.cli.commands import COMMANDS, DATA_OPTIONS, EXPERIMENT, Command, build_parsers
from dci_lightning.cli.modes import MODES
from dci_lightning.training.determinism import convert_determinism_errors
from dci_lightning.training.options import require_known_options
from dci_lightning.utils.errors import UserError
from dci_lightning.utils.plugins import import_classes

FULL_COLLECTION_THRESHOLD = 1000


def separate_experiment_options(parser: ArgumentParser, args: list[str]) -> tuple[list[str], list[str]]:
    """Return the arguments of `parser`, and the other options, each of which has exactly one value."""
    own_args, experiment_options, remaining = [], [], iter(args)
    for arg in remaining:
        name = arg.partition("=")[0]
        is_own = any(o.startswith(name) if parser.allow_abbrev else o == name for o in parser._option_string_actions)
        if arg.startswith(("--", "-c")) and not is_own:
            experiment_options += [arg, *islice(remaining, "=" not in arg)]
        else:
            own_args.append(arg)
    return own_args, experiment_options


def select_command(name: str, args: list[str]) -> Command:
    return mode.command if (mode := MODES.get(name)) and mode.is_selected(args) else COMMANDS[name]


def parse_command(args: list[str]) -> tuple[str, dict[str, Any]]:
    """Return the subcommand and its function's arguments. Only the names of the experiment's options are checked."""
    parser, subparsers = build_parsers()
    if not args or args[0] not in COMMANDS:
        # This exits, with the help or an error.
        parser.parse_args(args[:1])
    name, *own_args = args
    arguments: dict[str, Any] = {}
    command, subparser = select_command(name, own_args), subparsers[name]
    if command is not COMMANDS[name]:
        subparser = MODES[name].build_parser(name)
    elif name in MODES and {"-h", "--help"} & set(own_args):
        # The experiment's parser prints the help of the first form.
        print(MODES[name].build_parser(name).format_help())
    if parameter := command.experiment_parameter:
        if parameter == EXPERIMENT:
            own_args, arguments[parameter] = [], own_args
        else:
            own_args, arguments[parameter] = separate_experiment_options(subparser, own_args)
        require_known_options(name, arguments[parameter])
    arguments |= vars(subparser.parse_args(own_args))
    if (model := arguments.pop("model", None)) and model.class_path:
        import_classes([model.class_path])
    return name, arguments


@convert_determinism_errors()
def run_command(args: list[str]) -> None:
    name, arguments = parse_command(args)
    function = resolve_name(f"dci_lightning.{select_command(name, args[1:]).function}")
    if DATA_OPTIONS not in arguments:
        # After the function's import, as Lightning sets its own log levels when it is imported.
        from dci_lightning.utils.logging_config import configure_logging

        configure_logging()
    if EXPERIMENT in arguments:
        from dci_lightning.training.experiment import DCICLI

        arguments[EXPERIMENT] = DCICLI(name, arguments[EXPERIMENT])
    function(**arguments)


def main(args: Sequence[str] | None = None) -> None:
    # Each full collection during the imports would scan their millions of objects, none of which is garbage.
    gc.set_threshold(*gc.get_threshold()[:2], FULL_COLLECTION_THRESHOLD)
    try:
        run_command(list(sys.argv[1:] if args is None else args))
    except (UserError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        raise SystemExit(1) from None
    except KeyboardInterrupt:
        raise SystemExit(130) from None
