"""Inputs of sweeps and cross-validations, and readers of their outputs."""

import csv
from pathlib import Path

import generated
import yaml
from generated_tables import encode_delimited

from dci_lightning.sweeps.sweep import list_distinct_runs, plan_ablations

TINY_SETTINGS = {
    "model": {
        "encoders": {"vision": "tiny", "text": "tiny"},
        "network": {"width": 8, "heads": 2, "depth": 1, "prototypes": 4},
    },
    "trainer": {"max_epochs": 1, "accelerator": "cpu", "precision": "32-true"},
}


def merge_settings(base, changes):
    nested = {k: merge_settings(base[k], v) for k, v in changes.items() if isinstance(v, dict) and k in base}
    return base | changes | nested


def write_overlay(name="small.yaml", data=None, **changes):
    settings = merge_settings(TINY_SETTINGS, changes) | ({"data": {"init_args": data}} if data else {})
    Path(name).write_text(yaml.safe_dump(settings))
    return name


def create_site_rows(patient_count=12, directory=Path()):
    """Two images for each patient, two questions about each image, and three sites."""
    rows = []
    for index in range(2 * patient_count):
        generated.write_file(directory / f"{index}.png", generated.encode_image(index, "PNG"))
        shared = {"image": f"{index}.png", "patient": f"p{index // 2}", "site": "ABC"[index // 2 % 3]}
        rows.append(
            {"id": f"{index}-closed", "question": "Is there a mass?", "answer": ("yes", "no")[index % 2]} | shared
        )
        rows.append({"id": f"{index}-open", "question": "Which organ?", "answer": generated.ORGANS[index % 3]} | shared)
    return rows


def write_rows(rows, name="questions.csv"):
    return str(generated.write_file(Path(name), encode_delimited(rows)))


def create_table_sweep_args(rows, output_directory):
    """Write `rows` and an overlay, and return the command for one run on them."""
    options = ["--rows=full", "--seeds=1", f"--out={output_directory}"]
    return ["ablate", "--table", write_rows(rows), "--overlay", write_overlay(), *options]


def plan_directories(overlay="small.yaml", variants="full", datasets=None, table=None, seed_count=1):
    """Plan a sweep in `sweep/`, and return the directory of each distinct run by its label."""
    studies = plan_ablations(overlay, datasets, variants, range(seed_count), None, table, Path("sweep").absolute())
    return {run.label: run.directory for run in list_distinct_runs(studies)}


def read_csv(path):
    with Path(path).open() as file:
        return list(csv.DictReader(file))


def read_results(directory="sweep"):
    return {row["row"]: row for row in read_csv(f"{directory}/results.csv")}
