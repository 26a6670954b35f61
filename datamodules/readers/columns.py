"""Map a table's own column names to the fields of a record.

Without a mapping, a field is read from the column of its own name, or else from these:

- `image`: `image_path`, `figure_path`, `image_name`, `img_name`, `image_file`, `image_url`, `images`, `image_id`,
    `img_id`, `imageid`, `image_index`, `isic_id`, `dicom_id` or `path`.
- `question`: LLaVA's `conversations`. Each question is a record, without the `<image>` tag or the earlier turns.
- `answer`: `gt_answer` or `answers`.
- `choices`: `options`, or one column for each, such as `choice_a`, `option_a`, `choice_1` or `a`.
- `split`: any column of `train`, `val` and `test`, also spelled `training`, `valid`, `validation`, `dev` and `testing`.
- `patient`: `patient_id`, `patient_no`, `subject_id`, `mrn` and similar names, the image's path, or `lesion_id`.
- `id`: `question_id` or `qid`. The default is the row's position.
"""

from collections.abc import Collection, Mapping, Sequence

from dci_lightning.datamodules.readers.lists import CONVERSATION_COLUMNS
from dci_lightning.datamodules.readers.patients import find_patient_column
from dci_lightning.datamodules.readers.schema import Schema, format_columns, normalize_column_name
from dci_lightning.utils.errors import require

# The column names that are recognized for each field, in order of precedence.
FIELD_COLUMNS = {
    "image": (
        "image", "image_path", "figure_path", "image_name", "img_name", "image_file", "image_url", "images",
        "image_id", "img_id", "imageid", "image_index", "isic_id", "dicom_id", "path",
    ),
    "question": ("question", *CONVERSATION_COLUMNS),
    "answer": ("answer", "gt_answer", "answers", *CONVERSATION_COLUMNS),
    "choices": ("choices", "options"),
    "split": ("split",),
    "patient": ("patient",),
    "answer_type": ("answer_type",),
    "question_type": ("question_type",),
    "id": ("id", "question_id", "qid"),
    # Boxes have several conventions, so a column is read only if it is mapped.
    "box": (),
}  # fmt: skip
REQUIRED_FIELDS = ("image", "question", "answer")
MISSING_COLUMN_HINT = (
    "Rename them, or map them with --data.columns, such as '{image: file, answer: label}'. "
    "If the file has no header row, give positions: '{image: 1, question: 2, answer: 3}'. "
    "For a table of labels instead of questions, name them with --data.label_columns."
)


class ColumnMapping:
    """The `columns` setting of `Table`: for a field, a column name, a position, or None for no column.

    Attributes:
        lists_image_columns: Whether `image` is a list, which states that no other column is to be read as images.
        image_fields: `image`, and a numbered field for each further column of that list.
    """

    def __init__(self, setting: Mapping[str, str | int | list[int | str] | None]) -> None:
        setting = {normalize_column_name(name): column for name, column in setting.items()}
        columns = {name: column for name, column in setting.items() if not isinstance(column, list)}
        images = listed if isinstance(listed := setting.get("image"), list) else []
        require(
            len(columns) + bool(images) == len(setting) and len({*map(normalize_column_name, images)}) == len(images),
            f"--data.columns takes a list only for image, of one or more distinct columns, but it is {setting}.",
        )
        self.lists_image_columns = bool(images)
        self.image_fields = ["image", *(f"image_{number}" for number in range(2, len(images) + 1))]
        columns |= zip(self.image_fields, images, strict=False)
        self.positions = {name: column for name, column in columns.items() if isinstance(column, int)}
        # A column that is given by position takes the field's name.
        self.explicit_columns = {
            name: name if name in self.positions else normalize_column_name(column) for name, column in columns.items()
        }
        unknown = sorted(columns.keys() - FIELD_COLUMNS.keys() - self.positions.keys() - {*self.image_fields})
        require(not unknown, f"--data.columns cannot map {format_columns(unknown)}, only {', '.join(FIELD_COLUMNS)}.")
        for name in REQUIRED_FIELDS:
            require(self.explicit_columns.get(name, name), f"--data.columns maps {name} to null, but it is required.")
        require(0 not in self.positions.values(), "Positions in --data.columns start at 1, but one is 0.")
        require(
            not self.positions or not any(isinstance(column, str) for column in columns.values()),
            f"--data.columns must have either column names or positions, but it has both: {columns}.",
        )

    def create_schema(self, require_answers: bool, label_columns: Sequence[str] = ()) -> Schema:
        explicit = self.explicit_columns
        required_fields = ["image"] if label_columns else ["image", "question"]
        if require_answers:
            required_fields += [*explicit] if label_columns else ["answer", *explicit]
        required_columns = [
            (explicit[name],) if name in explicit else FIELD_COLUMNS[name]
            for name in dict.fromkeys(required_fields)
            if explicit.get(name, name) and name not in self.image_fields[1:]
        ]
        non_empty_columns = ("split", "patient", "patient_id", "id")
        sparse_columns = [*label_columns, *(explicit[name] for name in self.image_fields[1:])]
        return Schema(required_columns, self.positions, non_empty_columns, MISSING_COLUMN_HINT, sparse_columns)

    def resolve_columns(self, columns: Collection[str]) -> dict[str, str]:
        """Return the column of each field in a table with `columns`. A field without one is omitted."""
        available = [column for column in columns if column not in self.explicit_columns.values()]
        resolved = {
            name: next((alias for alias in aliases if alias in available), None)
            for name, aliases in FIELD_COLUMNS.items()
        }
        resolved["patient"] = find_patient_column(available)
        return {name: column for name, column in (resolved | self.explicit_columns).items() if column}
