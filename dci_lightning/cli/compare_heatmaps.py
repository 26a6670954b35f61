"""`lightning compare --heatmap`: several runs' heat maps for one question, side by side."""

import io
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from dci_lightning.cli.data_options import load_data
from dci_lightning.data.boxes import find_named_boxes
from dci_lightning.data.records import Record
from dci_lightning.evaluation.report import Figure, Section
from dci_lightning.inference.explanation import draw_explanations
from dci_lightning.inference.predictor import Predictor
from dci_lightning.training.run_directory import CONFIG_NAME
from dci_lightning.utils.errors import quote_cell, require, summarize_items
from dci_lightning.utils.files import compute_hash, write_atomically


def write_heatmaps(runs: Mapping[str, Path], records: Sequence[Record], ids: Sequence[str], directory: Path) -> Section:
    """Save one figure for each of `ids`, and return them as a section of the report. `runs` is by display name."""
    by_id = {record.id: record for record in records}
    unknown = [quote_cell(identifier) for identifier in ids if identifier not in by_id]
    require(not unknown, f"--heatmap names {summarize_items(unknown)}, which is not an id of the compared questions.")
    for name, run in runs.items():
        require(
            (run / "best.ckpt").is_file(), f"--heatmap requires a run directory with best.ckpt, but {name} has none."
        )
    by_id |= _read_source_records(next(iter(runs.values())), [by_id[identifier] for identifier in ids])
    predictors = {name: Predictor(run / "best.ckpt", abstain=False) for name, run in runs.items()}
    figures = []
    for record in map(by_id.__getitem__, dict.fromkeys(ids)):
        explanations = {
            name: predictor.explain([source.path for source in record.sources], record.question, record.choices)
            for name, predictor in predictors.items()
        }
        figure = draw_explanations(explanations, find_named_boxes(record, record.question), record.answer)
        figure.save(buffer := io.BytesIO(), "PNG")
        name = re.sub(r"[^\w-]+", "_", record.id)[:60]
        path = directory / f"heatmap-{name}{'' if name == record.id else '-' + compute_hash(record.id)[:6]}.png"
        with write_atomically(path) as temporary_path:
            temporary_path.write_bytes(buffer.getvalue())
        print(f"Heat maps: {path}")
        figures.append(Figure(record.question, buffer.getvalue(), "image/png"))
    return Section("Heat maps", ["A green box is a labeled region that the question names."], figures=figures)


def _read_source_records(run: Path, records: Sequence[Record]) -> dict[str, Record]:
    """A predictions file has no boxes, so read the same questions from the run's own data, if they are in it."""
    if not (run / CONFIG_NAME).is_file() or all(record.image_size != (0, 0) for record in records):
        return {}
    keys = {(record.id, record.image_hash) for record in records}
    test = load_data("compare", [f"--ckpt_path={run / 'best.ckpt'}"]).splits.get("test", [])
    return {record.id: record for record in test if (record.id, record.image_hash) in keys}
