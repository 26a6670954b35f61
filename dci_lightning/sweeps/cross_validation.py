"""Cross-validation as a sweep, with one run for each variant, seed and fold."""

import re
from pathlib import Path

from dci_lightning.datamodules import Table
from dci_lightning.sweeps.planner import VARIANTS_DIRECTORY, StudyRequest, locate_configs, plan_study
from dci_lightning.sweeps.pooling import write_pooled_results
from dci_lightning.sweeps.sweep import get_slot_count, list_seeds, run_sweep
from dci_lightning.training.configs import resolve_arguments
from dci_lightning.training.experiment import DCICLI
from dci_lightning.utils.errors import require

DEFAULT_VARIANT = "default"
# The sweep's own subdirectories.
RESERVED_NAMES = ("plans", "runs")


def run_cross_validation(
    fit_args: list[str],
    fold_count: int | None,
    leave_out: str | None,
    variants: str | None,
    seed_count: int,
    output: str | None,
    jobs: int | None,
) -> None:
    """Run every fold, and write the pooled results and the report.

    Args:
        fit_args: Options of `lightning fit`.
        fold_count: The number of folds, if `leave_out` is None.
        leave_out: The metadata column whose values are the folds.
        variants: Space-separated names or files. None runs `fit_args` alone, as the variant `default`.
        seed_count: The number of seeds, from `seed_everything` upward.
        output: The output directory. None means cross_validation under the Trainer's `default_root_dir`.
        jobs: The number of concurrent runs. None means one for each GPU.
    """
    slot_count = get_slot_count(jobs)
    files: dict[str, Path | None] = {path.stem: path for path in locate_configs(variants or "", VARIANTS_DIRECTORY)}
    require(not files.keys() & set(RESERVED_NAMES), f"A file in --rows ({variants}) is named plans or runs. Rename it.")
    require(
        not any(arg.startswith("--ckpt_path") for arg in fit_args),
        "cross_validate takes no --ckpt_path: the same command resumes it. To fine-tune, use --init_from.",
    )
    args, name = resolve_arguments("fit", fit_args)
    require(
        name or any(arg.startswith("--data") for arg in args),
        "Name an experiment or a table, as in `lightning cross_validate --folds 5 --data.table questions.csv`.",
    )
    args += [f"--data.folds={fold_count}" if leave_out is None else f"--data.leave_out={leave_out}", "--data.fold=1"]
    experiment = DCICLI("fit", args)
    data, seeds = experiment.datamodule, list_seeds(experiment.config.seed_everything, seed_count)
    table_names = [Path(source).stem for source in data.sources.values()][:1] if isinstance(data, Table) else []
    scheme_name = "leave_out_" + re.sub(r"\W", "_", data.leave_out) if data.leave_out else f"{fold_count}_folds"
    name = name or type(data).__name__.lower()
    request = StudyRequest(
        "-".join([name, *table_names, scheme_name]), name, "", experiment, args, files or {DEFAULT_VARIANT: None}, seeds
    )
    directory = (Path(output).expanduser() if output else experiment.root_directory / "cross_validation").absolute()
    study = plan_study(request, directory)
    run_sweep(
        [study], directory, slot_count, lambda: write_pooled_results(study, [*request.variants], seeds, directory)
    )
