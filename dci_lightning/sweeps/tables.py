"""The report's tables of whole-answer accuracy, and their CSV forms."""

from collections.abc import Iterable, Iterator, Sequence

from dci_lightning.evaluation.comparison_table import round_cells
from dci_lightning.evaluation.report import Table, format_difference
from dci_lightning.evaluation.scoring import get_column_group_name
from dci_lightning.evaluation.spreadsheets import format_csv
from dci_lightning.sweeps import paper
from dci_lightning.sweeps.results import Study, VariantResult

CSV_FORMAT = 1
GROUPS = ("open", "closed", "overall", "no_rewording")
PAPER_COLUMN = "paper: open / closed / overall"


def create_tables(study: Study) -> list[Table]:
    return [*_create_variant_tables(study), *_create_reference_table(study), *_create_group_tables(study)]


def _get_reported_accuracies(study: Study, name: str) -> tuple[float, ...]:
    """The paper's figures are for the test split, which cross-validation does not use."""
    return () if study.plan.folds else paper.REPORTED.get(study.plan.dataset, {}).get(name, ())


def _create_variant_tables(study: Study) -> Iterator[Table]:
    tables = {} if study.plan.folds else paper.TABLES
    others = [name for name in study.variants if not any(name in names for names in tables.values())]
    for title, names in {**tables, "Other variants" if tables else "Variants": sorted(others)}.items():
        present = [name for name in names if name in study.variants]
        if present and (present != ["full"] or title != "Table III"):
            rows = [_create_variant_row(study, name) for name in present]
            yield Table("Table IV" if (title, study.plan.dataset) == ("Table II", "slake_cp") else title, rows)


def _create_variant_row(study: Study, name: str) -> dict[str, str]:
    result, reported = study.variants[name], _get_reported_accuracies(study, name)
    seeds = str(len(result.runs)) + f" of {result.planned_seed_count}" * (len(result.runs) < result.planned_seed_count)
    return _create_accuracy_row("variant", result) | {
        "seeds": seeds + f", {len(result.failures)} failed" * bool(result.failures),
        PAPER_COLUMN: " / ".join(["-"] * (3 - len(reported)) + [*map(str, reported)]) if reported else "",
    }


def _create_accuracy_row(header: str, result: VariantResult) -> dict[str, str]:
    """The first columns are those that a phone shows without scrolling."""
    row = {header: result.title, "overall": "", "over baseline": _format_difference(result, "overall")}
    return row | {group.replace("_", " "): _format_accuracy(result, group) for group in GROUPS}


def _create_reference_table(study: Study) -> Iterator[Table]:
    if study.references:
        yield Table("Reference baselines", [_create_accuracy_row("model", r) for r in study.references.values()])


def _create_group_tables(study: Study) -> Iterator[Table]:
    """One table for each value of each metadata column."""
    items = {item for result in study.variants.values() for r in result.records for item in r.metadata.items()}
    for column, value in sorted(items):
        group = get_column_group_name(column, value)
        rows = [
            {
                "model": result.title,
                "accuracy": _format_accuracy(result, group),
                "over baseline": _format_difference(result, group),
                "questions": f"{question_count:,}",
            }
            for result in (*study.variants.values(), *study.references.values())
            if (question_count := _count_questions(result, group))
        ]
        yield Table(f"{column}: {value}", rows)


def _count_questions(result: VariantResult, group: str) -> int:
    return next((scores["questions"].get(group, 0) for scores in result.scores.values()), 0)


def _format_accuracy(result: VariantResult, group: str) -> str:
    mean, deviation = result.get_accuracy(group)
    return "" if mean is None else f"{mean:.1f}" + ("" if deviation is None else f" ± {deviation:.1f}")


def _format_difference(result: VariantResult, group: str) -> str:
    return format_difference(result.differences[group]) if group in result.differences else ""


def format_results_csv(studies: Sequence[Study]) -> str:
    """One row for each variant."""
    statistics = [f"{group}_{statistic}" for group in GROUPS for statistic in ("mean", "sd")]
    rows = [
        [
            *_identify_row(study, name),
            *(len(result.runs), result.planned_seed_count, len(result.failures)),
            *(value for group in GROUPS for value in result.get_accuracy(group)),
            *result.differences.get("overall", [None] * 3),
            (_get_reported_accuracies(study, name) or [None])[-1],
        ]
        for study in studies
        for name, result in study.variants.items()
    ]
    return _format_csv(["seeds", "planned", "failed", *statistics], ["paper_overall"], rows)


def format_groups_csv(studies: Sequence[Study]) -> str:
    """One row for each group of each variant and reference baseline."""
    rows = [
        [
            *_identify_row(study, name),
            *(group, count, *result.get_accuracy(group)),
            *result.differences.get(group, [None] * 3),
        ]
        for study in studies
        for name, result in (*study.variants.items(), *((f"reference/{k}", v) for k, v in study.references.items()))
        for group, count in next(iter(result.scores.values()), {"questions": {}})["questions"].items()
    ]
    return _format_csv(["group", "questions", "mean", "sd"], [], rows)


def _identify_row(study: Study, name: str) -> list[str]:
    return [study.plan.dataset, study.plan.title, study.plan.overlay, name]


def _format_csv(columns: list[str], last_columns: list[str], rows: Iterable[Sequence[object]]) -> str:
    interval = ["difference", "difference_low", "difference_high"]
    headers = ["dataset", "split", "overlay", "row", *columns, *interval, *last_columns, "format"]
    return format_csv(headers, ([*round_cells(row), CSV_FORMAT] for row in rows))
