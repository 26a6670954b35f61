"""The second forms of `predict` and `audit`, which need no Trainer and have their own options."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from jsonargparse import ArgumentParser

from dci_lightning.cli.commands import DATA_OPTIONS, Command
from dci_lightning.cli.scoring_options import add_prediction_columns_option
from dci_lightning.data.records import SPLITS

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


def _add_prediction_options(parser: ArgumentParser) -> None:
    parser.epilog = "Describe the data as for `lightning score`. The output of `test` or `score` needs no description."
    parser.add_argument("--predictions", required=True, metavar="FILE", help="any file that `lightning score` reads")
    add_prediction_columns_option(parser)
    parser.add_argument("--split", action="extend", nargs=1, choices=[*SPLITS, "all"], help="test by default")
    parser.add_argument("--output", metavar="DIR", help="for audit.json; by default, the directory of the predictions")


MODES = {
    "audit": Mode(
        Command("cli.audit_predictions:audit_predictions", "Audit any model's predictions.", DATA_OPTIONS),
        ("--predictions", "--prediction_columns", "--split"),
        _add_prediction_options,
    ),
    "predict": Mode(
        Command("cli.predict_images:predict_images", "Answer questions about each image of a directory."),
        ("--images", "--question", "--choice"),
        _add_image_options,
    ),
}
