"""The second forms of `predict` and `audit`, which need no Trainer and have their own options."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from jsonargparse import ArgumentParser

from dci_lightning.cli.commands import Command

# A shorter prefix could abbreviate an experiment's option, as `--pr` does --print_config.
MIN_OPTION_LENGTH = 5


class Mode(NamedTuple):
    """Any of `selectors`, which the command's first form lacks, selects `command`."""

    command: Command
    selectors: tuple[str, ...]
    add_options: Callable[[ArgumentParser], None]

    def is_selected(self, args: Sequence[str]) -> bool:
        options = [option for arg in args if len(option := arg.partition("=")[0]) >= MIN_OPTION_LENGTH]
        return any(selector.startswith(option) for selector in self.selectors for option in options)

    def build_parser(self, name: str) -> ArgumentParser:
        parser = ArgumentParser(prog=f"lightning {name}", description=self.command.summary, allow_abbrev=True)
        self.add_options(parser)
        return parser


def _add_image_options(parser: ArgumentParser) -> None:
    parser.add_argument("--ckpt_path", required=True, help="a run's best.ckpt, an exported model or its Hub name")
    parser.add_argument("--images", required=True, metavar="DIR", help="searched recursively")
    parser.add_argument("--question", required=True, action="append", help="asked of each image; repeat it for several")
    parser.add_argument("--choice", action="append", help="an option of every question; repeat it for each")
    parser.add_argument("--output", metavar="DIR", help="by default, predict-N beside the checkpoint")
    parser.add_argument("--abstain", type=bool, default=True, help="false also answers out-of-distribution inputs")
    parser.add_argument("--model.class_path", help="the checkpoint's own VQAModel class, which is then imported")


MODES = {
    "predict": Mode(
        Command("cli.predict_images:predict_images", "Answer questions about each image of a directory."),
        ("--images", "--question", "--choice"),
        _add_image_options,
    ),
}
