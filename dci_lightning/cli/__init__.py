"""The `lightning` and `dci` programs. Each command imports what it needs, so `--help` is instant."""

import argparse
import gc
import re
import sys
from collections.abc import Callable, Sequence
from importlib import import_module
from itertools import islice
from pkgutil import resolve_name

from dci_lightning.training.determinism import convert_determinism_errors
from dci_lightning.training.options import require_known_options
from dci_lightning.utils.errors import UserError

FULL_COLLECTION_THRESHOLD = 1000
# These take LightningCLI's options: --config, --model.*, --data.* and --trainer.*.
EXPERIMENT_COMMANDS = {
    "fit": ("training.fit:fit", "Train a model, or resume a run."),
    "validate": ("training.evaluate:evaluate", "Score a checkpoint on the validation split."),
    "test": ("training.evaluate:evaluate", "Score a checkpoint on the test split."),
    "predict": ("training.evaluate:predict", "Answer a table of questions."),
    "audit": ("audit.command:audit", "Measure what a checkpoint really uses, and look for leaks."),
}
OTHER_COMMANDS = {
    "ask": ("cli.ask:ask", "Ask a checkpoint about one image."),
    "serve": ("inference.page:serve", "Ask a checkpoint from a web page on this machine."),
    "export": ("cli.export:export", "Write a model as safetensors, with its configuration and model card."),
    "ablate": ("ablation.sweep:ablate", "Run the ablations and write their report."),
    "bench": ("benchmark.runner:bench", "Time training against a plain and a careful PyTorch loop."),
    "demo": ("cli.demo:demo", "Compare the baseline with DCI on generated images, with no download."),
}
# These have their own options, and take an experiment's options to describe the data. They load no model.
DATA_COMMANDS = {
    "splits": ("cli.splits:export_splits", "Export the training, validation and test splits."),
    "score": ("cli.score:score_file", "Score any model's predictions."),
    "compare": ("cli.compare:compare_inputs", "Compare runs or prediction files, with paired intervals."),
}
DATA_OPTION = re.compile(
    r"(-c|--config|--ckpt_path|--seed_everything|--(data|model|trainer)(\.[^=]+)?)(=.*)?", re.DOTALL
)


def parse_boolean(text: str) -> bool:
    return bool(("false", "true").index(text.lower()))


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("lightning", description="Dual Causal Inference for medical VQA.")
    group = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, (_, summary) in EXPERIMENT_COMMANDS.items():
        group.add_parser(name, help=summary)
    group.add_parser("cross_validate", help="Train and test on k folds, or with each site held out.")
    ask, serve, export, ablate, bench, demo = (
        group.add_parser(name, help=summary, description=summary) for name, (_, summary) in OTHER_COMMANDS.items()
    )
    for command in (ask, serve, export):
        command.add_argument("--ckpt_path", required=True, help="a run's best.ckpt, an exported model or its Hub name")
    ask.add_argument("--image", required=True, help="a JPEG, PNG, TIFF, BMP, WebP or DICOM file")
    ask.add_argument("--question", required=True, action="append", help="repeat it to ask several")
    ask.add_argument("--choice", action="append", help="an option of a multiple-choice question; repeat it for each")
    ask.add_argument("--heatmap", metavar="OUT.png", help="save a figure with the answer's heat map")
    ask.add_argument("--json", action="store_true", dest="as_json", help="print one JSON object for each question")
    for command in (ask, serve):
        command.add_argument(
            "--abstain",
            type=parse_boolean,
            default=True,
            metavar="true|false",
            help="false also answers about images and questions that are unlike the training data",
        )
    serve.add_argument("--port", type=int, default=7860)
    export.add_argument("--output", required=True, help="a new or empty directory")
    ablate.add_argument("--overlay", help="a name from experiments/overlays, or a file")
    ablate.add_argument("--datasets", help="names from experiments, or files, separated by spaces")
    ablate.add_argument("--table", help="your own table of questions; --datasets is then `table` by default")
    ablate.add_argument("--rows", help="names from experiments/ablations, or files; all by default")
    ablate.add_argument(
        "--search", help="names from experiments/search, or files: each variant takes the best on validation data"
    )
    ablate.add_argument("--seeds", type=int, default=3, help="how many")
    ablate.add_argument("--out", default="runs/ablation", help="the sweep's directory")
    ablate.add_argument("--jobs", type=int, help="runs at a time; by default one for each GPU, or one")
    for command in (ablate, bench):
        command.add_argument("--data", help="a directory that holds vqa-rad, slake, slake-cp and pathvqa")
    bench.add_argument("--out", default="runs/bench.json")
    bench.add_argument("--only", choices=["training", "scoring"], help="run one part alone")
    demo.add_argument("--out", default="runs", help="where the run's directory goes")
    add_data_commands(group.add_parser)
    return parser


def add_data_commands(add_parser: Callable[..., argparse.ArgumentParser]) -> None:
    epilog = "Describe the data as for `lightning test`: with --config and --data.* options, or a run's --ckpt_path."
    splits, score, compare = (
        add_parser(name, help=summary, description=summary, epilog=epilog)
        for name, (_, summary) in DATA_COMMANDS.items()
    )
    splits.add_argument("--output", required=True, metavar="DIR", help="for train.jsonl, val.jsonl and test.jsonl")
    score.add_argument(
        "--predictions", required=True, metavar="FILE", help="id and prediction, or question_id and text"
    )
    score.add_argument("--output", required=True, metavar="DIR", help="for metrics.json and predictions.jsonl")
    compare.add_argument("inputs", nargs="+", metavar="RUN_OR_PREDICTIONS", help="each is compared with the first")
    compare.add_argument("--output", metavar="DIR", help="for report.html, report.md and comparison.json")
    compare.add_argument(
        "--heatmap",
        action="append",
        dest="heatmap_ids",
        metavar="ID",
        help="draw every run's heat map for the question with this id, into --output; repeat it for several",
    )
    for command in (score, compare):
        command.add_argument(
            "--split",
            action="append",
            choices=["test", "val", "train", "all"],
            help="the rows of the data to score, test by default; repeat it to combine splits",
        )


def separate_data_options(args: list[str]) -> tuple[list[str], list[str]]:
    """Return the command's own arguments, and the experiment options. Each of those has exactly one value."""
    own_args, data_options, remaining = [], [], iter(args)
    for arg in remaining:
        if DATA_OPTION.fullmatch(arg):
            data_options += [arg, *islice(remaining, "=" not in arg)]
        else:
            own_args.append(arg)
    return own_args, data_options


@convert_determinism_errors()
def run_command(args: list[str]) -> None:
    if args and args[0] in EXPERIMENT_COMMANDS:
        require_known_options(args[0], args[1:])
        from dci_lightning.training.experiment import Experiment

        _import_command(EXPERIMENT_COMMANDS[args[0]][0])(Experiment(args[0], args[1:]))
    elif args and args[0] in DATA_COMMANDS:
        own_args, data_options = separate_data_options(args)
        options = vars(build_parser().parse_args(own_args))
        # Not through `_import_command`, whose logging configuration imports torch.
        resolve_name(f"dci_lightning.{DATA_COMMANDS[options.pop('command')][0]}")(**options, data_options=data_options)
    elif args[:1] == ["cross_validate"]:
        from dci_lightning.cli.cross_validate import cross_validate

        cross_validate(args[1:])
    else:
        options = vars(build_parser().parse_args(args))
        _import_command(OTHER_COMMANDS[options.pop("command")][0])(**options)


def _import_command(target: str) -> Callable[..., object]:
    from dci_lightning.utils.logging_config import configure_logging

    module, name = target.split(":")
    function = getattr(import_module(f"dci_lightning.{module}"), name)
    # After the import, as Lightning sets its own log levels when it is imported.
    configure_logging()
    return function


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
