"""Planning: resolve a study's variants, seeds and folds into run directories, and store its plan."""

import shlex
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

from filelock import FileLock

from dci_lightning.checkpoints.serialization import SELECTED_NAME
from dci_lightning.datamodules import VQADataModule
from dci_lightning.settings import Settings
from dci_lightning.sweeps.identity import RunInputs, compute_inputs, hash_splits, select_training_settings
from dci_lightning.sweeps.migrations import migrate_format_1_runs, restore_format_1_base
from dci_lightning.sweeps.plan import Plan, PlannedVariant, get_data_directory, read_plan, write_plan
from dci_lightning.sweeps.references import ReferenceJob
from dci_lightning.sweeps.results import write_test_records
from dci_lightning.sweeps.runs import Run, RunIndex
from dci_lightning.training.configs import EXPERIMENTS_DIRECTORY
from dci_lightning.training.experiment import DCICLI, create_experiment
from dci_lightning.utils.errors import UserError, require
from dci_lightning.utils.files import compute_hash
from dci_lightning.utils.plugins import import_classes

VARIANTS_DIRECTORY = EXPERIMENTS_DIRECTORY / "ablations"
# Data settings that change no record, so variants that differ only in them share a DataModule.
BATCH_SETTINGS = ("batch_size", "questions_per_image")


@dataclass
class StudyRequest:
    """The variants and seeds to run on one data set.

    Attributes:
        name: Names the plan, and is part of each new run directory's name.
        dataset: The name of the data set's configuration.
        overlay: The names of the overlays, separated by spaces.
        experiment: The parsed `args`.
        args: The arguments of `lightning fit` that all variants share, with the configurations resolved.
        variants: By name, the file that is applied last. None applies nothing.
        seeds: The seeds to run.
        choices: By variant, the file that a search applies after the variant's own.
    """

    name: str
    dataset: str
    overlay: str
    experiment: DCICLI
    args: list[str]
    variants: dict[str, Path | None]
    seeds: Sequence[int]
    choices: Mapping[str, Path | None] = field(default_factory=dict)

    def get_args(self, variant: str) -> list[str]:
        return [
            *self.args,
            *(f"--config={path}" for path in (self.variants[variant], self.choices.get(variant)) if path),
        ]

    def get_title(self, variant: str) -> str:
        title, choice = read_title(self.variants[variant]) or variant, self.choices.get(variant)
        return f"{title} ({read_title(choice) or choice.stem})" if choice else title


class PlannedStudy(NamedTuple):
    """`runs` are those that were requested. The plan at `path` may also have those of earlier commands."""

    path: Path
    runs: list[Run]
    references: list[ReferenceJob]


class Fold(NamedTuple):
    """The data of one run. A study without cross-validation has one fold, whose `settings` are empty."""

    settings: dict[str, int]
    data: VQADataModule
    splits_hash: str

    @property
    def suffix(self) -> str:
        return f" fold {self.data.fold}" if self.settings else ""


def locate_configs(names: str, packaged_directory: Path) -> list[Path]:
    """Each of the space-separated `names` is a packaged configuration's, or a file's path."""
    try:
        split_names = shlex.split(names)
    except ValueError as error:
        raise UserError(f"{names!r} is not a list of names: {error}.") from None
    files = []
    for name in split_names:
        paths = (packaged_directory / f"{name}.yaml", Path(name).expanduser(), EXPERIMENTS_DIRECTORY.parent / name)
        found = [path for path in paths if path.is_file()]
        if not found:
            known = ", ".join(sorted(path.stem for path in packaged_directory.glob("*.yaml")))
            raise UserError(f"{name!r} is neither a file nor one of: {known}.")
        files.append(found[0].resolve())
    files = list(dict.fromkeys(files))
    require(len({path.stem for path in files}) == len(files), f"Two of these files have the same name: {names}.")
    return files


def plan_study(request: StudyRequest, output_directory: Path, plans_name: str = "plans") -> PlannedStudy:
    """Find or create the directory of every run, and merge the plan with the stored one. Only `plans` is reported."""
    experiment, loader = request.experiment, FoldLoader(request.experiment)
    base_folds = loader.load_folds(base_settings := experiment.settings)
    settings = {name: experiment.parse_settings(request.get_args(name)) for name in request.variants}
    for values in settings.values():
        directories = (path.parent for path in request.variants.values() if path)
        import_classes(Settings.from_dict(values["model"]).class_names, directories)
    folds = {name: loader.load_folds(values) for name, values in settings.items()}
    inputs = {name: [compute_inputs(settings[name], fold.splits_hash) for fold in folds[name]] for name in settings}
    base = {"settings": base_settings, "inputs": asdict(compute_inputs(base_settings, _hash_folds(base_folds)))}
    references = [
        ReferenceJob.create(
            f"{request.dataset} reference baselines{fold.suffix}",
            output_directory,
            _update_data(base_settings, fold.settings),
            compute_inputs(base_settings, fold.splits_hash),
        )
        for fold in base_folds
    ]
    data = experiment.datamodule
    plan = Plan(
        request.dataset,
        request.overlay,
        data.unfolded_title,
        data.fold_names,
        base,
        [job.directory.name for job in references],
        {},
    )
    path, runs_directory, runs = output_directory / plans_name / f"{request.name}.json", output_directory / "runs", []
    with FileLock(runs_directory / ".lock"):
        for distinct_folds in loader.folds.values():
            if not data.fold_names:
                migrate_format_1_runs(runs_directory, distinct_folds[0].data, distinct_folds[0].splits_hash)
            records = [record for fold in distinct_folds for record in fold.data.get_records("test")]
            all_records = chain(*distinct_folds[0].data.splits.values())
            write_test_records(get_data_directory(path, _hash_folds(distinct_folds)), records, all_records)
        index = RunIndex(runs_directory)
        for name in request.variants:
            variant = plan.variants[name] = PlannedVariant(request.get_title(name), {}, _hash_folds(folds[name]))
            for seed in request.seeds:
                for fold, fold_inputs in zip(folds[name], inputs[name], strict=True):
                    values = _update_data(settings[name], fold.settings) | {"seed_everything": seed}
                    prefix = f"{name}-{seed}-{request.name}{fold.suffix.replace(' ', '-')}"
                    directory = index.get_or_create(prefix, values, type(fold.data), fold_inputs)
                    variant.runs.setdefault(str(seed), []).append(directory.name)
                    label = f"{request.dataset} {name} seed {seed}{fold.suffix}"
                    kept_checkpoints = _get_kept_checkpoints(fold, seed == request.seeds[0])
                    runs.append(Run(label, directory, values, fold_inputs, kept_checkpoints))
        if path.exists():
            _merge_plan(plan, read_plan(path), data, index)
        write_plan(path, plan)
    return PlannedStudy(path, runs, references)


@dataclass
class FoldLoader:
    """Reads the data once for each distinct set of data settings, since a variant may change them."""

    experiment: DCICLI
    folds: dict[str, list[Fold]] = field(default_factory=dict)

    def load_folds(self, settings: dict[str, Any]) -> list[Fold]:
        key = compute_hash(_update_data(settings, dict.fromkeys(BATCH_SETTINGS))["data"])
        if key not in self.folds:
            # The experiment's own settings are the first to be loaded.
            first = _create_datamodule(settings) if self.folds else self.experiment.datamodule
            for split in ("train", "test"):
                first.get_records(split)
            require(
                first.fold_names == self.experiment.datamodule.fold_names,
                f"A variant changes the folds from {self.experiment.datamodule.fold_names} to {first.fold_names}.",
            )
            self.folds[key] = []
            for values in [{"fold": number} for number in range(1, len(first.fold_names) + 1)] or [{}]:
                is_first = values.get("fold", first.fold) == first.fold
                data = first if is_first else _create_datamodule(_update_data(settings, values))
                self.folds[key].append(Fold(values, data, hash_splits(data.splits)))
        return self.folds[key]


def _get_kept_checkpoints(fold: Fold, is_first_seed: bool) -> tuple[str, ...]:
    """A fold is an ordinary run. An ablation sweep has hundreds of runs, so it keeps less."""
    if fold.settings:
        return ("best.ckpt", "last.ckpt", SELECTED_NAME)
    return ("best.ckpt",) if is_first_seed else ()


def _create_datamodule(settings: dict[str, Any]) -> VQADataModule:
    return create_experiment("fit", {"data": settings["data"]}).datamodule


def _update_data(settings: dict[str, Any], values: dict[str, Any]) -> dict[str, Any]:
    return settings | {"data": settings["data"] | {"init_args": settings["data"]["init_args"] | values}}


def _hash_folds(folds: list[Fold]) -> str:
    return folds[0].splits_hash if len(folds) == 1 else compute_hash([fold.splits_hash for fold in folds])


def read_title(path: Path | None) -> str:
    first_line = path.read_text(encoding="utf-8-sig").partition("\n")[0] if path else ""
    return first_line.removeprefix("#").strip() if first_line.startswith("#") else ""


def _merge_plan(plan: Plan, earlier: Plan, data: VQADataModule, index: RunIndex) -> None:
    """Keep the variants and seeds that an earlier command or another machine planned, if they are still current."""
    has_same_base, variants = _has_same_base(plan, earlier, data, index), {}
    for name, variant in earlier.variants.items():
        if variant.splits is None:
            # Of a format-1 plan, only the runs that were verified against the data.
            inputs = {seed: index.inputs.get(index.directory / names[0]) for seed, names in variant.runs.items()}
            current = RunInputs(**plan.base["inputs"])
            runs = {seed: names for seed, names in variant.runs.items() if inputs[seed] == current}
            variant = PlannedVariant(variant.title, runs, current.splits)
        if requested := plan.variants.get(name):
            if any(variant.runs.get(seed) == names for seed, names in requested.runs.items()):
                requested.runs = variant.runs | requested.runs
            variants[name] = requested
        elif has_same_base and variant.runs:
            variants[name] = variant
    plan.variants = variants | plan.variants


def _has_same_base(plan: Plan, earlier: Plan, data: VQADataModule, index: RunIndex) -> bool:
    inputs = RunInputs(**plan.base["inputs"])
    if "recipe" in earlier.base:
        directories = [index.directory / name for name in sorted(earlier.run_names)]
        settings = restore_format_1_base(earlier.base["recipe"], directories, plan.base["settings"], data)
    else:
        settings = earlier.base["settings"] if earlier.base["inputs"] == plan.base["inputs"] else None
    if settings is None:
        return False
    stored, current = (
        select_training_settings(values | {"seed_everything": None}, type(data), inputs)
        for values in (settings, plan.base["settings"])
    )
    return stored == current
