"""Adjustment for declared and discovered confounders, through the command line."""

import numpy as np
import pytest
import torch
from generated_sweeps import create_site_rows, read_results, write_overlay, write_rows
from helpers import (
    SMALL,
    TINY,
    assert_same_weights,
    get_only_run,
    load_weights,
    read_json,
    run_cli,
    run_cli_expecting_error,
    start_process,
    wait_for_process,
)
from PIL import Image

DECLARED = [*SMALL, "--data.confounder_columns=[site,question]", "--model.network.decoder=text"]
FROZEN = ["--model.encoders.freeze_vision=true", "--model.encoders.grid=2"]


def write_two_site_table():
    """Brightness gives the answer, with noise. The simulated site is easier to see."""
    generator, rows = np.random.default_rng(0), []
    for index in range(400):
        pixels = generator.normal(80 + 25 * (index % 2) + generator.normal(0, 14), 4, (64, 64))
        Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(f"{index}.png")
        rows.append(
            {
                "image": f"{index}.png",
                "question": f"Is finding {index // 2 % 12} there?",
                "answer": ("no", "yes")[index % 2],
            }
        )
    return [
        f"--data.table={write_rows(rows)}",
        "--data.site_signature=noise",
        *TINY,
        *FROZEN,
        "--trainer.max_epochs=5",
        "--model.network.textual_dictionary=none",
        "--model.optimizer.lr=2e-3",
    ]


def fit_and_test(root, *args):
    run_cli("fit", *args, f"--trainer.default_root_dir={root}")
    run_cli("test", "--ckpt_path", get_only_run(root) / "best.ckpt")
    return read_json(get_only_run(root) / "metrics.json")["accuracy"]


def test_declared_and_discovered_sites_are_removed_and_audited():
    args = write_two_site_table()
    unadjusted = fit_and_test("unadjusted", *args)
    for root, option in (
        ("declared", "--data.confounder_columns=[site]"),
        ("found", "--model.network.discover_strata=true"),
    ):
        assert fit_and_test(root, *args, option)["site_is_usual/no"] > unadjusted["site_is_usual/no"] + 15
    audits = {}
    for root in ("unadjusted", "declared"):
        run_cli("audit", "--ckpt_path", get_only_run(root) / "best.ckpt")
        audits[root] = read_json(get_only_run(root) / "audit.json")["confounders"]
    before, after = (audits[root]["column/site"] for root in audits)
    assert before["answer_gain"] > 25 and audits["unadjusted"]["appearance/discovered"]["answer_gain"] > 25
    assert before["read_from_I"] > after["read_from_I"] + 15


@pytest.mark.parametrize("estimator", ["stratified", "ipw", "group_dro", "last_layer"])
def test_each_estimator_changes_training_and_resumes_exactly(estimator):
    args = [*DECLARED, *FROZEN, "--trainer.max_epochs=3"]
    run_cli("fit", *args, "--model.network.estimator=none", "--trainer.default_root_dir=none")
    args.append(f"--model.network.estimator={estimator}")
    run_cli("fit", *args, "--trainer.default_root_dir=whole")
    run_cli("fit", *args, "--trainer.max_steps=4")
    last = get_only_run() / "last.ckpt"
    assert "confounder_columns" in run_cli_expecting_error(
        "fit", "--ckpt_path", last, "--data.confounder_columns=[site]"
    )
    run_cli("fit", "--ckpt_path", last, "--trainer.max_steps=-1")
    assert_same_weights(last, get_only_run("whole") / "last.ckpt")
    key = "model.network.decoder.terms.weight"
    assert not load_weights(last)[key].equal(load_weights(get_only_run("none") / "last.ckpt")[key])


def test_two_ranks_take_the_same_step_as_one():
    args = [
        *DECLARED,
        *FROZEN,
        "--model.network.estimator=group_dro",
        "--model.network.dropout=0",
        "--trainer.max_steps=2",
    ]
    wait_for_process(start_process("fit", *args, "--trainer.devices=2", "--trainer.default_root_dir=two"))
    run_cli("fit", *args)
    one, two = (torch.load(get_only_run(root) / "last.ckpt", weights_only=True) for root in ("runs", "two"))
    torch.testing.assert_close(*(state["optimizer_states"][0]["state"] for state in (one, two)), atol=1e-5, rtol=1e-2)


def test_strata_with_no_common_answer_are_refused():
    rows = [row | {"site": row["answer"]} for row in create_site_rows()]
    message = run_cli_expecting_error(
        "fit", f"--data.table={write_rows(rows)}", *TINY, "--data.confounder_columns=[site]"
    )
    assert "No training answer occurs in more than one stratum" in message


def test_a_search_selects_on_validation_data_and_reuses_the_winning_run(tmp_path):
    base = write_overlay(
        data={"images": 64}, model={"network": {"width": 32}, "optimizer": {"lr": 0.0}}, trainer={"max_epochs": 4}
    )
    (tmp_path / "learning.yaml").write_text("# learns\nmodel: {optimizer: {lr: 0.003}}")
    output = run_cli(
        "ablate",
        f"--overlay={base}",
        "--datasets=phantom",
        "--rows=baseline",
        "--seeds=1",
        "--search=learning.yaml",
        "--out=sweep",
    )
    assert "phantom baseline: learns" in output and "1 finished, 0 to do" in output
    assert list(read_results()) == ["baseline"] and "(learns)" in (tmp_path / "sweep/report.md").read_text()
