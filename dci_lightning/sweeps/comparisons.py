"""The rows of a study in the comparison table, and its stored copies of other models' prediction files."""

import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path

from dci_lightning.data.records import Record
from dci_lightning.datamodules.readers.prediction_files import (
    PredictionColumns,
    parse_named_path,
    read_prediction_file,
)
from dci_lightning.datamodules.readers.prediction_joins import join_matching_data
from dci_lightning.evaluation.comparison import Model
from dci_lightning.evaluation.result_files import format_jsonl
from dci_lightning.sweeps.results import BASELINE, Study, get_prediction_directory, read_study
from dci_lightning.utils.errors import UserError, require
from dci_lightning.utils.files import compute_hash, write_text


def list_models(study: Study) -> Iterator[tuple[list[Record], list[Model]]]:
    """Yield each set of test records with its models, as a variant may change the split. The baseline is first."""
    variants = [study.variants[name] for name in sorted(study.variants, key=lambda name: name != BASELINE)]
    groups: dict[str, tuple[list[Record], list[Model]]] = {}
    for result in (*variants, *study.references.values(), *study.prediction_files):
        if runs := [result.predictions[seed] for seed in sorted(result.predictions, key=int)]:
            key = compute_hash(result.list_questions())
            groups.setdefault(key, (result.records, []))[1].append(Model(result.title, runs))
    yield from groups.values()


def add_prediction_files(names: str, columns: PredictionColumns | None, plan_paths: Sequence[Path]) -> None:
    """Store each of the space-separated files with every study whose test questions it answers."""
    try:
        named_paths = [*map(parse_named_path, shlex.split(names))]
    except ValueError as error:
        raise UserError(f"--predictions ({names!r}) is not a list of files: {error}.") from None
    studies = [*map(read_study, plan_paths)]
    data = [(study.plan.title, study.records) for study in studies]
    titles: set[tuple[int, str]] = set()
    for name, path in named_paths:
        title = name or path.stem
        for index, (_, texts, probabilities) in join_matching_data(
            data, read_prediction_file(path, columns), path
        ).items():
            require((index, title) not in titles, f"Two --predictions are named {title}. Name them as NAME=FILE.")
            titles.add((index, title))
            directory = get_prediction_directory(plan_paths[index], studies[index].plan)
            contents = {"title": title, "predictions": texts, "yes_probabilities": probabilities}
            write_text(directory / f"{compute_hash(title)[:12]}.json", format_jsonl([contents]))
