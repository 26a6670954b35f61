"""Public data sets that have labels instead of questions, each read from the user's own download."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, ClassVar

from dci_lightning.data.records import SPLITS, Record
from dci_lightning.datamodules.base import VQADataModule
from dci_lightning.datamodules.readers.rows import read_rows
from dci_lightning.datamodules.readers.schema import Row, RowError, Schema, normalize_column_name, read_text
from dci_lightning.datamodules.readers.wordings import ANY_FINDING
from dci_lightning.datamodules.sites import SITE_COLUMN, USUAL_SITE_COLUMN
from dci_lightning.datamodules.subsampling import Candidate, Subgroup, subsample_sites
from dci_lightning.datamodules.table import Table
from dci_lightning.utils.errors import UserError, quote_cell, require


def _find_table(root: str | None, address: str, *names: str) -> str:
    """Return the first of `names` that exists in `root`."""
    hint = f"Download the data set from {address}, and give --data.root the directory that holds {names[0]}."
    if not root:
        raise UserError(f"--data.root is not set. {hint}")
    paths = [path for name in names if (path := Path(root).expanduser() / name).is_file()]
    require(paths, f"--data.root ({root}) has no {names[0]}. {hint}")
    return str(paths[0])


class SiteDataset(Table):
    """A table of labels that records each image's site.

    The group columns are `site` and any of the table's. A subsample has one yes/no label: malignant (`mel`, `bcc` or
    `akiec`) for HAM10000, where yes is usually at `rosendahl` and no at `vidir_modern`; and any finding for
    ChestX-ray14, where yes is usually `AP` and no `PA`. Lesions or patients are split first, and half of each split is
    positive. The test split has equal numbers in the four site-and-label groups, and does not depend on
    `site_agreement`, which the `unconfounded` overlay sets to 0.5.

    Args:
        root: The directory that holds the data set's table, with the images anywhere below it.
        label_columns: The labels to ask about. By default, the data set's main label.
        each_finding: Also ask a yes/no question about each of the data set's findings.
        subsample_sizes: The numbers of training, validation and test images of a subsample in which the site predicts
            the label, by site_agreement, except at test. Null uses all images.
    """

    address: ClassVar[str]
    table_names: ClassVar[tuple[str, ...]]
    # The names of the file's columns for the image, the patient and the label.
    source_columns: ClassVar[tuple[str, str, str]]
    main_label: ClassVar[str]
    findings: ClassVar[tuple[str, ...]]
    # The yes/no label of a subsample, and the usual sites of its negative and positive images.
    binary_label: ClassVar[str]
    usual_sites: ClassVar[tuple[str, str]]

    def __init__(
        self,
        root: str | None = None,
        label_columns: list[str] | None = None,
        each_finding: bool = False,
        subsample_sizes: list[int] | None = None,
        **kwargs: Any,
    ) -> None:
        require(
            subsample_sizes is None
            or (len(subsample_sizes) == len(SPLITS) and all(size > 0 and size % 4 == 0 for size in subsample_sizes)),
            f"subsample_sizes ({subsample_sizes}) must be three positive multiples of 4.",
        )
        self.subsample_sizes, self.each_finding = subsample_sizes, each_finding
        label_columns = label_columns or [self.binary_label if subsample_sizes else self.main_label]
        super().__init__(
            table=_find_table(root, self.address, *self.table_names),
            root=root,
            columns={"patient": self.source_columns[1]},
            label_columns=[*label_columns, *(self.findings if each_finding else ())],
            train_table=None,
            val_table=None,
            test_table=None,
            answer_separator=None,
            answer_lists=None,
            patient_pattern=None,
            **kwargs,
        )

    @property
    def variant(self) -> str:
        parts = [type(self).__name__]
        if self.subsample_sizes:
            parts.append(f"subsampled by site (agreement {self.site_agreement})")
        if self.each_finding:
            parts.append("each finding")
        return ", ".join(parts)

    def derive_cells(self, row: Row) -> dict[str, object]:
        """Return `site`, a boolean for `binary_label` and each of `findings`, and any other columns to add."""
        raise NotImplementedError

    def get_records(self, split: str) -> list[Record]:
        return VQADataModule.get_records(self, split)

    def read_table(self, source: str, schema: Schema) -> Iterator[Row]:
        rows = list(read_rows(Path(source), self.source_columns))
        for row in rows:
            row.cells |= {normalize_column_name(name): cell for name, cell in self.derive_cells(row).items()}
            row.cells["id"] = Path(row.get_text(self.source_columns[0])).stem
        columns = rows[0].cells if rows else {}
        schema.parse_header(source, list(columns))
        return iter(self._subsample_rows(rows, self.subsample_sizes) if self.subsample_sizes else rows)

    def _subsample_rows(self, rows: list[Row], sizes: list[int]) -> list[Row]:
        candidates = []
        for row in rows:
            if (site := row.get_text(SITE_COLUMN)) in self.usual_sites:
                is_positive = bool(row.cells[normalize_column_name(self.binary_label)])
                subgroup = Subgroup(is_positive, site == self.usual_sites[is_positive])
                row.cells[USUAL_SITE_COLUMN] = "yes" if subgroup.is_usual_site else "no"
                candidates.append(Candidate(row.get_text("id"), row.get_text(self.source_columns[1]), subgroup))
        require(candidates, f"No row of {self.table_names[0]} has the site {' or '.join(self.usual_sites)}.")
        splits = subsample_sites(
            candidates, dict(zip(SPLITS, sizes, strict=True)), self.site_agreement, self.split_seed
        )
        for row in rows:
            row.cells["split"] = splits.get(row.get_text("id"))
        return [row for row in rows if row.cells["split"]]


class HAM10000(SiteDataset):
    """Dermoscopy images with seven diagnoses, split by lesion. `site` is the source, as `dataset` is."""

    address = "https://doi.org/10.7910/DVN/DBW86T"
    table_names = ("HAM10000_metadata.csv", "HAM10000_metadata.tab", "HAM10000_metadata")
    source_columns = ("image_id", "lesion_id", "dx")
    diagnoses: ClassVar[dict[str, str]] = {
        "akiec": "actinic keratosis",
        "bcc": "basal cell carcinoma",
        "bkl": "benign keratosis",
        "df": "dermatofibroma",
        "mel": "melanoma",
        "nv": "melanocytic nevus",
        "vasc": "vascular lesion",
    }
    main_label, binary_label, findings = "diagnosis", "malignant", tuple(diagnoses.values())
    usual_sites = ("vidir_modern", "rosendahl")

    def derive_cells(self, row: Row) -> dict[str, object]:
        if (code := row.get_text("dx").lower()) not in self.diagnoses:
            raise RowError(f"the dx is {quote_cell(code)}, not one of {', '.join(self.diagnoses)}", row.origin)
        return {
            **{name: key == code for key, name in self.diagnoses.items()},
            "diagnosis": self.diagnoses[code],
            "malignant": code in ("akiec", "bcc", "mel"),
            "age": row.get_text("age") or "unknown",
            **({SITE_COLUMN: row.get_text("dataset")} if "dataset" in row.cells else {}),
        }


class ChestXray14(SiteDataset):
    """Chest X-rays with fourteen findings, split by patient. `view` and `site` are the view position, AP or PA.

    The test split is `test_list.txt`, if that file is present and there is no subsample.
    """

    address = "https://nihcc.app.box.com/v/ChestXray-NIHCC"
    table_names = ("Data_Entry_2017.csv", "Data_Entry_2017_v2020.csv")
    source_columns = ("image_index", "patient_id", "finding_labels")
    main_label = binary_label = ANY_FINDING
    findings = (
        "Atelectasis", "Cardiomegaly", "Consolidation", "Edema", "Effusion", "Emphysema", "Fibrosis", "Hernia",
        "Infiltration", "Mass", "Nodule", "Pleural_Thickening", "Pneumonia", "Pneumothorax",
    )  # fmt: skip
    usual_sites = ("PA", "AP")

    def derive_cells(self, row: Row) -> dict[str, object]:
        labels, view = set(row.get_text("finding_labels").split("|")) - {"No Finding"}, row.get_text("view_position")
        if unknown := labels.difference(self.findings):
            raise RowError(f"the finding {quote_cell(min(unknown))} is not one of ChestX-ray14's", row.origin)
        cells: dict[str, object] = {name: name in labels for name in self.findings}
        return cells | {ANY_FINDING: bool(labels), "view": view, SITE_COLUMN: view}

    def read_table(self, source: str, schema: Schema) -> Iterator[Row]:
        rows, test_list = list(super().read_table(source, schema)), Path(source).with_name("test_list.txt")
        if test_list.is_file() and not self.subsample_sizes:
            self.notes.append(f"The test split is the published one, {test_list.name}.")
            test_images = set(read_text(test_list).split())
            for row in rows:
                row.cells["split"] = "test" if row.get_text("image_index") in test_images else "train"
        return iter(rows)


class CheXpert(Table):
    """Chest X-rays with thirteen findings. `valid.csv` is the test split, and validation is held out by patient.

    `view` is a group column.

    Args:
        root: The directory that holds train.csv, valid.csv and the directories train and valid.
        label_columns: The labels to ask about. By default, all but No Finding.
    """

    address = "https://stanfordmlgroup.github.io/competitions/chexpert/"
    findings = (
        "Enlarged Cardiomediastinum", "Cardiomegaly", "Lung Opacity", "Lung Lesion", "Edema", "Consolidation",
        "Pneumonia", "Atelectasis", "Pneumothorax", "Pleural Effusion", "Pleural Other", "Fracture", "Support Devices",
    )  # fmt: skip

    def __init__(self, root: str | None = None, label_columns: list[str] | None = None, **kwargs: Any) -> None:
        super().__init__(
            train_table=_find_table(root, self.address, "train.csv"),
            test_table=_find_table(root, self.address, "valid.csv"),
            root=root,
            label_columns=label_columns or list(self.findings),
            table=None,
            val_table=None,
            columns=None,
            answer_separator=None,
            answer_lists=None,
            patient_pattern=r"patient\d+",
            **kwargs,
        )

    @property
    def variant(self) -> str:
        return "CheXpert"

    def get_records(self, split: str) -> list[Record]:
        return VQADataModule.get_records(self, split)

    def read_table(self, source: str, schema: Schema) -> Iterator[Row]:
        for row in super().read_table(source, schema):
            row.cells["view"] = row.get_text("ap/pa") or row.get_text("frontal/lateral")
            yield row
