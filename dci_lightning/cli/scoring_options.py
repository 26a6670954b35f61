"""The options of the commands that load no model."""

from jsonargparse import ArgumentParser


def add_prediction_columns_option(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--prediction_columns",
        type=dict[str, str | None] | None,
        metavar="MAPPING",
        help="the columns of a predictions file, such as '{id: qid, prediction: output}'",
    )


def add_ablate_prediction_options(ablate: ArgumentParser) -> None:
    ablate.add_argument("--predictions", help="other models' files, as FILE or NAME=FILE, separated by spaces")
    add_prediction_columns_option(ablate)


def add_scoring_options(splits: ArgumentParser, score: ArgumentParser, compare: ArgumentParser) -> None:
    for parser in (splits, score, compare):
        parser.epilog = "Describe the data as for `lightning test`: with --config and --data.*, or a run's --ckpt_path."
    splits.add_argument("--output", required=True, metavar="DIR", help="for train.jsonl, val.jsonl and test.jsonl")
    score.add_argument(
        "--predictions", required=True, metavar="FILE", help="a table of answers, or an evaluation kit's output"
    )
    score.add_argument("--output", required=True, metavar="DIR", help="for metrics.json and predictions.jsonl")
    compare.add_argument(
        "inputs",
        nargs="+",
        metavar="[NAME=]INPUT",
        help="a run, a sweep or a predictions file; each model is compared with the first on its data set",
    )
    compare.add_argument("--output", metavar="DIR", help="for the report, the table and the forest plot")
    compare.add_argument(
        "--heatmap",
        action="append",
        dest="heatmap_ids",
        metavar="ID",
        help="draw every run's heat map for the question with this id, into --output; repeat it for several",
    )
    for parser in (score, compare):
        add_prediction_columns_option(parser)
        parser.add_argument(
            "--split",
            action="extend",
            nargs=1,
            choices=["test", "val", "train", "all"],
            help="the rows of the data to score, test by default; repeat it to combine splits",
        )
