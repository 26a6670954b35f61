"""Run the command line, and read its output files."""

import contextlib
import csv
import io
import json
import os
import re
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

from dci_lightning.cli import main

CPU = ["--trainer.accelerator=cpu", "--trainer.precision=32-true"]
TINY = [
    *CPU,
    "--model.encoders.vision=tiny",
    "--model.encoders.text=tiny",
    "--model.network.width=32",
    "--model.network.prototypes=8",
    "--trainer.max_epochs=1",
]
SMALL = ["--config=experiments/phantom.yaml", *TINY, "--data.images=16"]
PROGRAM = [sys.executable, "-m", "dci_lightning"]


def run_cli(*args):
    """Return the standard output."""
    with contextlib.redirect_stdout(io.StringIO()) as output:
        main([str(arg) for arg in args])
    return output.getvalue()


def run_cli_expecting_error(*args):
    """Return the single error message of a command that must fail."""
    with contextlib.redirect_stderr(io.StringIO()) as output, pytest.raises(SystemExit) as exit_info:
        run_cli(*args)
    assert exit_info.value.code == 1
    assert output.getvalue().count("Error: ") == 1 and "Traceback" not in output.getvalue()
    return output.getvalue().partition("Error: ")[2]


def start_process(*args, program=PROGRAM, **options):
    """Start a subprocess, without the seed that Lightning has left in this process's environment."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PL_")}
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(Path(__file__).parent), os.getenv("PYTHONPATH")]))
    command = [*program, *map(str, args)]
    return subprocess.Popen(
        command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **options
    )


def wait_for_process(process):
    output = process.communicate(timeout=240)[0]
    assert process.returncode == 0, output
    return output


def find_free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def get_only_run(root="runs"):
    (directory,) = Path(root).iterdir()
    return directory


def read_json(path):
    return json.loads(Path(path).read_text())


def read_jsonl(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def load_weights(path):
    return torch.load(path, weights_only=True)["state_dict"]


def assert_same_weights(first, second):
    torch.testing.assert_close(load_weights(first), load_weights(second), atol=0, rtol=0, equal_nan=True)


def assert_same_predictions(path, expected_path):
    actual, expected = read_jsonl(path), read_jsonl(expected_path)
    fields = ("id", "image_hash", "question", "answer", "answer_type", "prediction")
    assert [[line[name] for name in fields] for line in actual] == [
        [line[name] for name in fields] for line in expected
    ]
    assert [line["confidence"] for line in actual] == pytest.approx([line["confidence"] for line in expected], abs=1e-3)


def read_code_blocks(page, language):
    """Return the fenced blocks of a page under docs/."""
    text = (Path(__file__).parents[1] / "docs" / page).read_text()
    return [
        code for name, code in re.findall(r"^```(\w*)\n(.*?)^```", text, re.DOTALL | re.MULTILINE) if name == language
    ]


def read_point_estimates(path):
    """The rows of a sweep's results.csv without their intervals, which a released version computed differently."""
    with Path(path).open() as file:
        return [{k: v for k, v in row.items() if not k.endswith(("_low", "_high"))} for row in csv.DictReader(file)]


def wait_until(condition, timeout=30):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)
