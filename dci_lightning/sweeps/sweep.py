"""The sweep runner, and `lightning ablate`: execute the runs that the plans lack, then write the report."""

from collections.abc import Callable, Sequence
from pathlib import Path

import torch

from dci_lightning.datamodules import Combined
from dci_lightning.datamodules.benchmark import Benchmark
from dci_lightning.datamodules.readers.prediction_files import PredictionColumns
from dci_lightning.sweeps import worker
from dci_lightning.sweeps.comparisons import add_prediction_files
from dci_lightning.sweeps.planner import VARIANTS_DIRECTORY, PlannedStudy, StudyRequest, locate_configs, plan_study
from dci_lightning.sweeps.report import write_report
from dci_lightning.sweeps.runs import Run
from dci_lightning.sweeps.scheduler import Status, execute_jobs, exit_on_sigterm
from dci_lightning.sweeps.search import SEARCH_DIRECTORY, select_candidates
from dci_lightning.training.configs import EXPERIMENTS_DIRECTORY
from dci_lightning.training.experiment import DCICLI
from dci_lightning.utils.errors import escape_control_characters, require

DATASETS = "vqarad vqarad_clean slake slake_cp pathvqa"
# `seed_everything` accepts 32 bits.
SEED_LIMIT = 2**32


def ablate(
    overlay: str | None,
    datasets: str | None,
    rows: str | None,
    seeds: int,
    data: str | None,
    table: str | None,
    out: str,
    jobs: int | None,
    search: str | None,
    predictions: str | None = None,
    prediction_columns: PredictionColumns | None = None,
    first_seed: int = 0,
) -> None:
    """The arguments are the command's options."""
    directory, slot_count = Path(out).expanduser().absolute(), get_slot_count(jobs)
    require(predictions or not prediction_columns, "--prediction_columns requires --predictions.")
    seed_range = list_seeds(first_seed, seeds)
    studies = plan_ablations(overlay, datasets, rows, seed_range, data, table, directory, search, slot_count)
    if predictions:
        add_prediction_files(predictions, prediction_columns, [study.path for study in studies])
    run_sweep(studies, directory, slot_count)


def plan_ablations(
    overlay: str | None,
    datasets: str | None,
    variants: str | None,
    seeds: Sequence[int],
    data_root: str | None,
    table: str | None,
    output_directory: Path,
    search: str | None = None,
    slot_count: int = 1,
) -> list[PlannedStudy]:
    """Plan one study for each data set. With `search`, first execute the runs that select each variant's settings."""
    candidates = locate_configs(search or "", SEARCH_DIRECTORY)
    overlays = locate_configs(overlay or "", EXPERIMENTS_DIRECTORY / "overlays")
    files = locate_configs(variants or "", VARIANTS_DIRECTORY) or sorted(VARIANTS_DIRECTORY.glob("*.yaml"))
    overlay_names, studies = [path.stem for path in overlays], []
    for dataset in locate_configs(datasets or ("table" if table else DATASETS), EXPERIMENTS_DIRECTORY):
        is_benchmark = dataset.parent == EXPERIMENTS_DIRECTORY and dataset.stem != "table"
        require(not (table and is_benchmark), f"--table ({table}) does not apply to --datasets {dataset.stem}.")
        args = [f"--config={path}" for path in (dataset, *overlays)] + ([f"--data.table={table}"] if table else [])
        experiment = DCICLI("fit", args)
        if data_root and isinstance(data := experiment.datamodule, Benchmark | Combined):
            subdirectory = data.directory_name if isinstance(data, Benchmark) else ""
            args.append(f"--data.root={Path(data_root).expanduser().absolute() / subdirectory}")
            experiment = DCICLI("fit", args)
        name = "-".join([dataset.stem, *([Path(table).stem] if table else []), *overlay_names])
        request = StudyRequest(
            name, dataset.stem, " ".join(overlay_names), experiment, args, {path.stem: path for path in files}, seeds
        )
        if candidates:
            request = select_candidates(request, candidates, output_directory, slot_count)
        studies.append(plan_study(request, output_directory))
    return studies


def list_seeds(first_seed: int, seed_count: int) -> range:
    require(seed_count > 0, f"--seeds ({seed_count}) must be at least 1.")
    require(
        0 <= first_seed <= SEED_LIMIT - seed_count,
        f"The first seed ({first_seed}) must be from 0 to {SEED_LIMIT - seed_count}.",
    )
    return range(first_seed, first_seed + seed_count)


def get_slot_count(jobs: int | None) -> int:
    """Return the number of concurrent runs: `jobs`, or else one for each GPU."""
    require(jobs is None or jobs > 0, f"--jobs ({jobs}) must be at least 1.")
    return jobs or max(1, torch.cuda.device_count())


def run_sweep(
    studies: Sequence[PlannedStudy], directory: Path, slot_count: int, write_outputs: Callable[[], None] | None = None
) -> None:
    """Execute the unfinished runs, and raise an error if one fails or stops before its end.

    Args:
        studies: The planned studies.
        directory: The sweep's directory. Its report is written even if the sweep is interrupted.
        slot_count: The number of concurrent runs.
        write_outputs: Writes the command's own outputs, before the report.
    """
    runs = list_distinct_runs(studies)
    pending = [run for run in runs if not run.is_finished]
    lines = [f"  {run.label}" for run in pending] or ["Nothing left to do."]
    print(f"\nPlan: {len(runs)} distinct runs, {len(runs) - len(pending)} finished, {len(pending)} to do.")
    print("\n".join(map(escape_control_characters, lines)), flush=True)
    with exit_on_sigterm():
        try:
            counts = execute_jobs(pending, worker.execute_run, slot_count)
            # Their failure is noted in the report, and does not fail the sweep.
            references = {job.directory: job for study in studies for job in study.references if not job.is_finished}
            execute_jobs(list(references.values()), worker.execute_reference_job, slot_count)
        finally:
            if write_outputs:
                write_outputs()
            print(f"Report: {write_report(directory)}", flush=True)
    messages = {
        Status.FAILED: "failed. The report lists them, and the same command retries them.",
        Status.STOPPED: "stopped before the end of training. The same command resumes them.",
    }
    problems = [f"{counts[status]} run(s) {message}" for status, message in messages.items() if counts[status]]
    require(not problems, "\n".join(problems))


def list_distinct_runs(studies: Sequence[PlannedStudy]) -> list[Run]:
    """Order by seed, so that an unfinished sweep already covers every variant."""
    distinct: dict[Path, Run] = {}
    runs = (run for study in studies for run in study.runs)
    for run in sorted(runs, key=lambda run: run.settings["seed_everything"]):
        distinct.setdefault(run.directory, run)
    return list(distinct.values())
