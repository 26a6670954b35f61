"""The subcommands' own options."""

import inspect
import shlex
from pkgutil import resolve_name

import pytest

from dci_lightning.cli import parse_command
from dci_lightning.cli.commands import COMMANDS
from dci_lightning.utils.errors import UserError

REQUIRED_OPTIONS = {
    "cross_validate": "--folds 2",
    "ask": "--ckpt_path m --image i --question q",
    "serve": "--ckpt_path m",
    "export": "--ckpt_path m --output o",
    "splits": "--output o",
    "score": "--predictions p --output o",
    "compare": "a b",
}


def parse_line(line):
    return parse_command(shlex.split(line))[1]


@pytest.mark.slow
@pytest.mark.parametrize("name", COMMANDS)
def test_options_match_the_function_parameters(name):
    signature = inspect.signature(resolve_name(f"dci_lightning.{COMMANDS[name].function}"))
    arguments = parse_line(f"{name} {REQUIRED_OPTIONS.get(name, '')}")
    assert signature.bind(**arguments).arguments == arguments


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        (
            "ask --ckpt=m --image 1e3 --question 'a: b' --question [1] --choice yes --choice null --abstain False",
            {
                "ckpt_path": "m",
                "image": ["1e3"],
                "question": ["a: b", "[1]"],
                "choice": ["yes", "null"],
                "abstain": False,
            },
        ),
        ("ask --ckpt_path null --image '{}' --question 007 --json", {"ckpt_path": "null", "as_json": True}),
        (
            "compare -c x.yaml 1 2 --data.root=d --split val --split test --heatmap 07 --heatmap -1 --out o",
            {
                "inputs": ["1", "2"],
                "split": ["val", "test"],
                "heatmap_ids": ["07", "-1"],
                "output": "o",
                "data_options": ["-c", "x.yaml", "--data.root=d"],
            },
        ),
        (
            "cross_validate --seed 3 --leave_out site --trainer.callbacks+ A --seeds=2 --refit false --out o",
            {
                "leave_out": "site",
                "seed_count": 2,
                "output": "o",
                "fit_args": ["--seed", "3", "--trainer.callbacks+", "A", "--refit", "false"],
            },
        ),
        ("ablate --rows 'a b' --data= --seeds 1", {"rows": "a b", "data": "", "seeds": 1, "jobs": None}),
        ("fit --print_config -c x --help", {"experiment": ["--print_config", "-c", "x", "--help"]}),
    ],
)
def test_values_reach_the_function_unchanged(line, expected):
    arguments = parse_line(line)
    assert {name: arguments[name] for name in expected} == expected


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("", "command"),
        ("train", "invalid choice"),
        ("cross_validate", "--folds"),
        ("cross_validate --folds 2 --leave_out site", "not allowed with"),
        ("ask --ckpt_path m --image i", "question"),
        ("compare a b --split dev", "invalid choice"),
        ("serve --ckpt_path m --port x", "port"),
        ("demo --config x", "--config"),
    ],
)
def test_invalid_command_line_exits_with_the_cause(line, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        parse_line(line)
    assert message in capsys.readouterr().err.partition("error: ")[2]


@pytest.mark.parametrize("name", ["cross_validate", "score"])
def test_mistyped_experiment_option_gets_a_suggestion(name):
    with pytest.raises(UserError, match=r"Did you mean --config\?"):
        parse_line(f"{name} {REQUIRED_OPTIONS[name]} --confgi x")
