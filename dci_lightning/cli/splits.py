"""`lightning splits`."""

from pathlib import Path

from dci_lightning.cli.data_options import load_data
from dci_lightning.data.records import SPLITS, Record
from dci_lightning.evaluation.predictions import describe_record
from dci_lightning.evaluation.result_files import format_jsonl
from dci_lightning.utils.errors import require
from dci_lightning.utils.files import write_text


def export_splits(output: str, data_options: list[str]) -> None:
    data, directory = load_data("splits", data_options), Path(output).expanduser()
    paths = {split: directory / f"{split}.jsonl" for split in SPLITS}
    contents = {split: format_jsonl(map(_describe_question, data.splits.get(split, []))) for split in SPLITS}
    conflicts = [
        path.name
        for split, path in paths.items()
        if path.exists() and path.read_text(encoding="utf-8", errors="replace") != contents[split]
    ]
    require(
        not conflicts,
        f"--output ({directory}) already has {', '.join(conflicts)} with other contents. "
        "Nothing was written. Choose another directory.",
    )
    for split, records in data.splits.items():
        write_text(paths[split], contents[split])
        print(f"{paths[split]}: {len(records):,} questions")


def _describe_question(record: Record) -> dict[str, object]:
    paths = [str(source.path.absolute()) for source in record.sources]
    fields = describe_record(record) | {"image": paths if len(paths) > 1 else paths[0], "metadata": record.metadata}
    return {name: value for name, value in fields.items() if name not in ("image_hash", "image_hashes")}
