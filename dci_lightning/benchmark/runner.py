"""`make bench`: our paths against a plain and a careful PyTorch loop, alternating, as ratios within one run."""

import tempfile
from pathlib import Path
from statistics import mean
from typing import Any

import torch
from tabulate import tabulate

from dci_lightning.benchmark import timers
from dci_lightning.benchmark.generative import measure_generative
from dci_lightning.benchmark.processes import run_measurements
from dci_lightning.benchmark.scoring import measure_scoring
from dci_lightning.benchmark.startup import measure_startup
from dci_lightning.benchmark.synthetic_data import write_table
from dci_lightning.training import hardware
from dci_lightning.training.experiment import DCICLI
from dci_lightning.utils.files import write_json

FORMAT = 1
ROUND_COUNT = 2
RANDOM_WEIGHTS = "--model.encoders.pretrained=false"


def bench(data: str | None, out: str, only: str | None = None) -> None:
    """`only` is `training`, `generative` or `scoring`, to run that part alone."""
    device = torch.device("cuda" if torch.cuda.is_available() and only != "scoring" else "cpu")
    results: dict[str, Any] = {"format": FORMAT, "hardware": hardware.describe_device(device)}
    if only in (None, "training", "generative"):
        with tempfile.TemporaryDirectory() as directory:
            results["data"] = "VQA-RAD and SLAKE" if data else "generated"
            training, testing = _describe_data(data, Path(directory))
            if only != "generative":
                results |= _measure_training(training, testing)
            if only != "training":
                results |= measure_generative(training, testing)
    if only in (None, "scoring"):
        results |= measure_scoring()
    write_json(Path(out), results)
    rows = [(name.replace("_", " "), value) for name, value in results.items() if isinstance(value, float)]
    rows += [(f"peak memory, {name} (GB)", value) for name, value in results.get("peak_gigabytes", {}).items()]
    heading = f"{results['hardware']}; {results.get('data', 'generated')} data"
    print(f"\n{heading}\n{tabulate(rows, floatfmt='.2f')}\nSaved as {out}")


def _describe_data(data: str | None, directory: Path) -> tuple[list[str], list[str]]:
    """Return the options of the data to train on, and of the data to test on."""
    if data:
        training = ["--config=experiments/vqarad.yaml", f"--data.root={Path(data) / 'vqa-rad'}"]
        return training, ["--config=experiments/slake.yaml", f"--data.root={Path(data) / 'slake'}"]
    print("No DATA given, so the images and questions are generated, in VQA-RAD's and SLAKE's sizes.")
    options = ["--config=experiments/table.yaml", f"--data.table={write_table(directory)}"]
    return options, options


def _measure_training(training: list[str], testing: list[str]) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as temporary_directory:
        shared = [
            "--trainer.devices=1",
            f"--trainer.default_root_dir={temporary_directory}",
            "--trainer.enable_progress_bar=false",
        ]
        run_directory = Path(temporary_directory, "quick")
        measured = _run_measurements([*training, *shared], [*testing, *shared], run_directory)
        image = DCICLI("fit", training).datamodule.get_records("train")[0].image
        startup = measure_startup(run_directory / "best.ckpt", image, training, Path(temporary_directory, "splits"))

    seconds = {name: mean(timing["seconds"] for timing in runs) for name, runs in measured.items()}
    memory = {name: max(timing["gigabytes"] for timing in measured[name]) for name in ("plain", "careful", "ours")}
    ratios = {
        "training_speedup": seconds["plain"] / seconds["ours"],
        "training_speedup_in_float32": seconds["plain"] / seconds.get("ours_float32", seconds["ours"]),
        "training_speedup_over_careful_loop": seconds["careful"] / seconds["ours"],
        "training_speedup_with_larger_groups": seconds["plain"] / seconds["ours_larger_groups"],
        "peak_memory_share": memory["ours"] / memory["plain"],
        "causal_share_of_step": (seconds["head_full"] - seconds["head_baseline"]) / seconds["ours"],
        "evaluation_speedup": seconds["plain_evaluation"] / seconds["our_evaluation"],
        "cache_speedup": seconds["quick_uncached"] / seconds["quick_fit"],
        "trainer_overhead": seconds["quick_fit"] / seconds["quick_bare"] - 1,
        "checkpoint_share_of_run": measured["quick_run"][0]["checkpoint_seconds"] / seconds["quick_run"],
    }
    return {
        "native_bfloat16": hardware.has_native_bfloat16("auto"),
        "paper_seconds_per_step": seconds["ours"],
        "plain_seconds_per_step": seconds["plain"],
        "careful_seconds_per_step": seconds["careful"],
        **ratios,
        **startup,
        "peak_gigabytes": memory,
        "measurements": measured,
    }


def _run_measurements(training: list[str], testing: list[str], run_directory: Path) -> dict[str, list[timers.Timing]]:
    paper, testing = [*training, RANDOM_WEIGHTS], [*testing, RANDOM_WEIGHTS]
    quick = [*training, "--config=experiments/overlays/quick.yaml"]
    baseline = [*paper, "--model.network.backdoor=false", "--model.network.instrument=false"]
    # A GPU's steps are too short to time only a few.
    scale = 8 if torch.cuda.is_available() else 1
    # Many more there than the loader's workers prefetch.
    reference_steps = (32, 128) if torch.cuda.is_available() else (1, 3)
    repeated: dict[str, tuple[Any, ...]] = {
        "plain": (timers.time_reference_training, paper, *reference_steps, False),
        "careful": (timers.time_reference_training, paper, *reference_steps, True),
        "ours": (timers.time_fit, paper, 8 * scale, 16 * scale),
        "quick_bare": (timers.time_bare_training, quick, 30, 150, "cached"),
        "quick_fit": (timers.time_fit, quick, 30, 150),
    }
    once: dict[str, tuple[Any, ...]] = {
        "ours_larger_groups": (timers.time_fit, [*paper, "--data.questions_per_image=8"], 8 * scale, 16 * scale),
        "quick_run": (timers.time_whole_run, quick, run_directory),
        "head_full": (timers.time_bare_training, paper, 5, 30, "head"),
        "head_baseline": (timers.time_bare_training, baseline, 5, 30, "head"),
        "quick_uncached": (timers.time_bare_training, quick, 3, 10, "uncached"),
        "plain_evaluation": (timers.time_plain_evaluation, testing, 4 * scale),
        "our_evaluation": (timers.time_test, testing),
    }
    if hardware.has_native_bfloat16("auto"):
        once["ours_float32"] = (timers.time_fit, [*paper, "--trainer.precision=32-true"], 2 * scale, 8 * scale)
    return run_measurements([*repeated.items(), *once.items(), *[*repeated.items()] * (ROUND_COUNT - 1)])
