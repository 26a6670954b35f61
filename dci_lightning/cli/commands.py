"""The subcommands and their own options. This imports none of their functions, so `--help` is instant."""

from typing import NamedTuple

from jsonargparse import ArgumentParser

from dci_lightning.cli.scoring_options import add_ablate_prediction_options, add_scoring_options


class Command(NamedTuple):
    """`experiment_parameter` is the parameter of `function` that takes --config, --data.* and the like, if any."""

    function: str
    summary: str
    experiment_parameter: str | None = None


# A command with this parameter has no options of its own, and gets them all parsed, as a `DCICLI`.
EXPERIMENT = "experiment"
# A command with this parameter loads no model.
DATA_OPTIONS = "data_options"
COMMANDS = {
    "fit": Command("training.fit:fit", "Train a model, or resume a run.", EXPERIMENT),
    "validate": Command("training.evaluate:evaluate", "Score a checkpoint on the validation split.", EXPERIMENT),
    "test": Command("training.evaluate:evaluate", "Score a checkpoint on the test split.", EXPERIMENT),
    "predict": Command("training.predict:predict", "Answer a table of questions.", EXPERIMENT),
    "audit": Command("audit.command:audit", "Measure what a checkpoint really uses, and look for leaks.", EXPERIMENT),
    "cross_validate": Command(
        "sweeps.cross_validation:run_cross_validation",
        "Train and test on k folds, or with each site held out.",
        "fit_args",
    ),
    "ask": Command("cli.ask:ask", "Ask a checkpoint about one or more images."),
    "serve": Command("cli.serve:serve", "Serve a checkpoint as a web page and an OpenAI-compatible API."),
    "export": Command("cli.export:export", "Write a model as safetensors, with its configuration and card."),
    "ablate": Command("sweeps.sweep:ablate", "Run the ablations and write their report."),
    "bench": Command("benchmark.runner:bench", "Time training against a plain and an optimized PyTorch loop."),
    "demo": Command("cli.demo:demo", "Compare the baseline with DCI on generated images, with no download."),
    "splits": Command("cli.splits:export_splits", "Export the training, validation and test splits.", DATA_OPTIONS),
    "score": Command("cli.score:score_file", "Score any model's predictions.", DATA_OPTIONS),
    "compare": Command("cli.compare:compare_inputs", "Compare runs or files, with paired intervals.", DATA_OPTIONS),
}


def build_parsers() -> tuple[ArgumentParser, dict[str, ArgumentParser]]:
    """Return the program's parser, and each subcommand's."""
    parser = ArgumentParser(prog="lightning", description="Dual Causal Inference for medical VQA.", allow_abbrev=True)
    subcommands, parsers = parser.add_subcommands(dest="command"), {}
    for name, command in COMMANDS.items():
        parsers[name] = subcommands.add_subcommand(
            name, ArgumentParser(description=command.summary), help=command.summary
        )
        parsers[name].prog = f"lightning {name}"
    _add_inference_options(parsers["ask"], parsers["serve"], parsers["export"])
    _add_study_options(parsers["ablate"], parsers["cross_validate"], parsers["bench"], parsers["demo"])
    add_scoring_options(parsers["splits"], parsers["score"], parsers["compare"])
    return parser, parsers


def _add_inference_options(ask: ArgumentParser, serve: ArgumentParser, export: ArgumentParser) -> None:
    for parser in (ask, serve, export):
        parser.add_argument("--ckpt_path", required=True, help="a run's best.ckpt, an exported model or its Hub name")
        parser.add_argument("--model.class_path", help="the checkpoint's own VQAModel class, which is then imported")
    ask.add_argument(
        "--image",
        required=True,
        action="append",
        help="an image, DICOM or NIfTI file, or a DICOM series directory; repeat it for several, in order",
    )
    ask.add_argument("--question", required=True, action="append", help="repeat it to ask several")
    ask.add_argument("--choice", action="append", help="an option of a multiple-choice question; repeat it for each")
    ask.add_argument("--heatmap", metavar="OUT.png", help="save a figure with the answer's heat map")
    ask.add_argument("--json", action="store_true", dest="as_json", help="print one JSON object for each question")
    for parser in (ask, serve):
        parser.add_argument("--abstain", type=bool, default=True, help="false also answers out-of-distribution inputs")
    serve.add_argument("--host", default="127.0.0.1", help="any but a loopback address requires a key in $DCI_API_KEY")
    serve.add_argument("--port", type=int, default=7860)
    export.add_argument("--output", required=True, help="a new or empty directory")


def _add_study_options(ablate: ArgumentParser, cv: ArgumentParser, bench: ArgumentParser, demo: ArgumentParser) -> None:
    ablate.add_argument("--overlay", help="a name from experiments/overlays, or a file")
    ablate.add_argument("--datasets", help="names from experiments, or files, separated by spaces")
    ablate.add_argument("--table", help="your own table of questions; --datasets is then `table` by default")
    ablate.add_argument("--rows", help="names from experiments/ablations, or files; all by default")
    ablate.add_argument("--search", help="names from experiments/search, or files, to select from on validation data")
    ablate.add_argument("--seeds", type=int, default=3, help="the number of seeds")
    ablate.add_argument("--first_seed", type=int, default=0, help="the first of them")
    ablate.add_argument("--out", default="runs/ablation", help="the sweep's directory")
    add_ablate_prediction_options(ablate)
    # `fit` takes --seed for --seed_everything, so it must not mean --seeds here.
    cv.allow_abbrev = False
    cv.epilog = "It also takes the options of `lightning fit`: --config, --data.*, --model.* and --trainer.*."
    scheme = cv.add_mutually_exclusive_group(required=True)
    scheme.add_argument("--folds", dest="fold_count", type=int, help="folds, which keep each patient and image whole")
    scheme.add_argument("--leave_out", metavar="COLUMN", help="hold out each value of this column, such as site")
    cv.add_argument("--rows", dest="variants", help="names from experiments/ablations, or files, separated by spaces")
    cv.add_argument("--seeds", dest="seed_count", type=int, default=1, help="seeds, from --seed_everything upward")
    cv.add_argument("--output", "--out", help="the output directory; by default runs/cross_validation")
    for parser in (ablate, cv):
        parser.add_argument("--jobs", type=int, help="concurrent runs; by default one for each GPU, or one")
    for parser in (ablate, bench):
        parser.add_argument("--data", help="a directory that holds vqa-rad, slake, slake-cp and pathvqa")
    bench.add_argument("--out", default="runs/bench.json")
    bench.add_argument("--only", choices=["training", "generative", "scoring"], help="run one part alone")
    demo.add_argument("--out", default="runs", help="the parent of the run directories")
