"""The stored plan of a study: the run directories of each variant, seed and fold on one data set."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from dci_lightning.evaluation.result_files import format_json, write_results
from dci_lightning.sweeps.migrations import migrate_plan_from_format_1
from dci_lightning.sweeps.runs import read_json
from dci_lightning.utils.errors import UserError, require
from dci_lightning.utils.files import write_text

FORMAT = 2


@dataclass
class PlannedVariant:
    """One variant's runs.

    Attributes:
        runs: By seed, the name of each fold's run directory. There is one without cross-validation.
        splits: The hash of the variant's splits, which names its test records. None in a format-1 plan.
    """

    title: str
    runs: dict[str, list[str]]
    splits: str | None


@dataclass
class Plan:
    """Every variant on one data set, under one overlay.

    Attributes:
        dataset: The name of the data set's configuration.
        overlay: The names of the overlays, separated by spaces.
        data: The data set's title.
        folds: The name of each fold. Empty without cross-validation.
        base: The `settings` and `inputs` before any variant is applied. A format-1 plan has only a hash, `recipe`.
        references: The name of each fold's directory of reference baselines. Empty in a format-1 plan.
    """

    dataset: str
    overlay: str
    data: str
    folds: list[str]
    base: dict[str, Any]
    references: list[str]
    variants: dict[str, PlannedVariant]

    @property
    def title(self) -> str:
        if not self.folds:
            return self.data
        column = self.base["settings"]["data"]["init_args"]["leave_out"]
        return f"{self.data}, " + (f"one fold for each {column}" if column else f"{len(self.folds)} folds")

    @property
    def run_names(self) -> set[str]:
        return {name for variant in self.variants.values() for names in variant.runs.values() for name in names}


def read_plan(path: Path) -> Plan:
    values = read_json(path)
    try:
        version = values.pop("format")
        require(version <= FORMAT, f"{path} has format {version}, from a newer dci-lightning. Upgrade to open it.")
        if version == 1:
            migrate_plan_from_format_1(values)
        variants = {name: PlannedVariant(**variant) for name, variant in values.pop("rows").items()}
        return Plan(**values, variants=variants)
    except (KeyError, TypeError) as error:
        raise UserError(f"{path} is not the plan of a sweep: {error!r}") from None


def write_plan(path: Path, plan: Plan) -> None:
    """An earlier plan moves to earlier-N/ if it names runs that `plan` does not."""
    values = {"format": FORMAT, **asdict(plan)}
    values["rows"] = values.pop("variants")
    if path.exists() and read_plan(path).run_names - plan.run_names:
        write_results(path.parent, {path.name: format_json(values)})
    else:
        write_text(path, format_json(values))


def get_data_directory(plan_path: Path, splits_hash: str) -> Path:
    """The directory of a study's test records. With them, the report needs no data."""
    return plan_path.with_suffix("") / splits_hash
