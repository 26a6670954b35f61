"""An export's README.md has the figures that `test` and `audit` wrote."""

import json
import re
from pathlib import Path

from helpers import SMALL, get_only_run, read_json, run_cli

from dci_lightning.evaluation.terminal import format_metric


def export_card(run, output):
    run_cli("export", "--ckpt_path", run / "best.ckpt", "--output", output)
    return re.sub(" +", " ", Path(output, "README.md").read_text())


def test_card_has_metrics_subgroups_confounders_and_baselines():
    run_cli("fit", *SMALL, "--data.images=200", "--trainer.max_steps=2", "--data.confounder_columns=[site]")
    run_cli("test", "--ckpt_path", (run := get_only_run()) / "best.ckpt", "--data.group_columns=[site]")
    metrics, card = read_json(run / "metrics.json"), export_card(run, "tested")
    for group in ("overall", metrics["worst_groups"]["site"]["group"]):
        cells = [format_metric(metrics, name, group) for name in ("accuracy", "sensitivity", "specificity", "auroc")]
        assert " | ".join([group, str(metrics["questions"][group]), *cells]) in card
    assert "| declared confounders | site |" in card and "| estimator | stratified |" in card
    assert f"| question-only | {metrics['question_only_accuracy']:.1f} |" in card
    assert "does not beat these baselines in accuracy: question-only." in card

    run_cli("audit", "--ckpt_path", run / "best.ckpt")
    scores = (audit := read_json(run / "audit.json"))["reference_baselines"]["kernel_ridge"]
    assert f"| kernel ridge | {format_metric(scores, 'accuracy', 'overall')} |" in export_card(run, "audited")
    audit["accuracy"]["model"] += 1
    (run / "audit.json").write_text(json.dumps(audit))
    assert "kernel ridge" not in export_card(run, "stale")
