"""The intervention raises accuracy when a shortcut reverses, through the real command line."""

from helpers import CPU, get_only_run, read_json, run_cli

SHIFTED = ["--config=experiments/phantom.yaml", "--config=experiments/overlays/reversed_validation.yaml", *CPU]


def measure_accuracy(variant):
    args = [*SHIFTED, f"--config=experiments/ablations/{variant}.yaml", f"--trainer.default_root_dir={variant}"]
    run_cli("fit", *args, "--data.images=300", "--trainer.max_epochs=6")
    run_cli("test", f"--ckpt_path={get_only_run(variant) / 'best.ckpt'}")
    return read_json(get_only_run(variant) / "metrics.json")["accuracy"]["overall"]


def test_the_intervention_gains_when_the_confounders_reverse():
    assert measure_accuracy("full") > measure_accuracy("no_intervention") + 5
