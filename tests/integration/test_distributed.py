"""Real processes: two against one, two nodes, and runs that are killed."""

import os
import signal
import sys
import time
from pathlib import Path

import pytest
import torch
from helpers import (
    SMALL,
    find_free_port,
    get_only_run,
    load_weights,
    read_json,
    read_jsonl,
    run_cli,
    start_process,
    wait_for_process,
)
from torch.testing import assert_close

RUN = [*SMALL, "--data.images=32"]


def read_predictions(directory):
    return [(line["id"], line["prediction"]) for line in read_jsonl(directory / "predictions.jsonl")]


def test_two_nodes_take_the_same_step_as_one_process():
    # Dropout draws differ between ranks.
    args = [*RUN, "--model.network.dropout=0", "--trainer.max_steps=2"]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=1"]
    torchrun += ["--master-addr=127.0.0.1", f"--master-port={find_free_port()}"]
    nodes = [
        start_process(
            "fit",
            *args,
            "--trainer.num_nodes=2",
            "--trainer.devices=1",
            "--trainer.default_root_dir=two",
            program=[*torchrun, f"--node-rank={rank}", "-m", "dci_lightning"],
        )
        for rank in range(2)
    ]
    run_cli("fit", *args, "--trainer.default_root_dir=one")
    for node in nodes:
        wait_for_process(node)
    one, two = (torch.load(get_only_run(root) / "last.ckpt", weights_only=True) for root in ("one", "two"))
    # AdamW's first moment is the gradients' running mean, so this compares the gradients, scale and all.
    first, second = ({k: v["exp_avg"] for k, v in run["optimizer_states"][0]["state"].items()} for run in (one, two))
    assert_close(first, second, atol=1e-5, rtol=1e-2)
    name = "model.network.visual_dictionary.entries"
    assert_close(one["state_dict"][name], two["state_dict"][name], atol=1e-4, rtol=0)


def test_two_processes_score_the_same_questions_as_one(trained, tmp_path):
    wait_for_process(
        start_process("test", "--ckpt_path", trained / "best.ckpt", "--trainer.devices=2", "--output", tmp_path)
    )
    assert read_json("metrics.json")["questions"] == read_json(trained / "metrics.json")["questions"]
    assert read_json("metrics.json")["accuracy"] == read_json(trained / "metrics.json")["accuracy"]
    assert read_predictions(tmp_path) == read_predictions(trained)


@pytest.mark.parametrize("devices", [1, 2])
def test_a_killed_run_resumes_to_the_same_end(devices):
    args = [
        *RUN,
        "--trainer.max_epochs=6",
        f"--trainer.devices={devices}",
        "--trainer.callbacks+=fault_injection.AssertDictionariesSynchronized",
    ]
    run = run_cli if devices == 1 else lambda *args: wait_for_process(start_process(*args))
    killed = start_process("fit", *args, "--trainer.default_root_dir=killed", start_new_session=True)
    while not list(Path().glob("killed/*/last.ckpt")):
        assert killed.poll() is None, killed.stdout.read()
        time.sleep(0.01)
    os.killpg(killed.pid, signal.SIGKILL)
    killed.communicate()
    last = get_only_run("killed") / "last.ckpt"
    assert torch.load(last, weights_only=True)["epoch"] < 5

    run("fit", "--config", last.with_name("config.yaml"), "--ckpt_path", last)
    run("fit", *args, "--trainer.default_root_dir=uninterrupted")
    directories = [get_only_run(root) for root in ("killed", "uninterrupted")]
    for name in ("last.ckpt", "best.ckpt"):
        assert_close(*(load_weights(directory / name) for directory in directories), atol=0, rtol=0)
    for directory in directories:
        run_cli("test", "--ckpt_path", directory / "best.ckpt", "--trainer.devices=1")
    assert read_predictions(directories[0]) == read_predictions(directories[1])
