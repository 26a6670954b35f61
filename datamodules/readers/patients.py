"""Find a table's patient column, and canonicalize its identifiers.

`007`, `7` and `7.0` are one patient, and so are `P-07` and `p7`. An empty cell, or a placeholder such as `N/A`, is an
error in rows that are split by patient. A column that may be the patient, such as `case_id`, is an error until
`columns` maps `patient` to a column or to null.
"""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from functools import lru_cache

from dci_lightning.datamodules.readers.schema import Row, RowError, format_columns
from dci_lightning.utils.errors import require

_IDENTIFIER = "(?:id|identifier|uid|no|nr|num|number|nummer|code|key|hash|name)"
_PERSON = "(?:patient(?:en)?|subject|subj|participant|person|paciente|paziente)"
# Both patterns match a column name without its punctuation.
_PATIENT_NAME = re.compile(
    rf"patient|{_PERSON}{_IDENTIFIER}|{_IDENTIFIER}{_PERSON}|(?:pat|pt)(?:id|no|nr)|mrn|medicalrecord(?:no|number)"
)
_AMBIGUOUS_NAME = re.compile(
    rf".*(?:{_PERSON}|mrn|case|study|exam|visit|encounter|admission|accession)(?:instance)?{_IDENTIFIER}?s?"
    rf"|{_IDENTIFIER}.*{_PERSON}|pid|pat|pt|(?:full|last|sur)?name|(?:nhs|hospital|record|chart)(?:no|number)"
    r"|.*(?:患者|病人|пациент|환자)(?:id|编号|番号|번호)?"
)
# Words in the names of columns whose codes and numbers describe something other than a person.
_ATTRIBUTE_WORDS = re.compile(
    r"(?:^|_)(?:age|date|time|year|size|width|height|site|scanner|question|answer|label|class|category|template"
    r"|annotator|reader|diagnosis|icd\d*|type|hospital|cent(?:er|re)|institution|device|model|modality|protocol"
    r"|sequence|source|dataset|version|organ|body|disease|finding|slice|frame)(?:_|$)"
)
_MISSING_TEXTS = frozenset(["-1", "inf", "#div/0!", "#name?", "#num!", "#ref!", "#value!"])
_MISSING_IDENTIFIERS = frozenset(["", "na", "nan", "none", "null", "unknown", "unk", "missing", "anonymous"])
# An unnamed identifier column has at least this many values, and at most this many images for each on average.
MIN_PATIENT_COUNT = 4
MAX_IMAGES_PER_PATIENT = 50


@lru_cache(maxsize=4096)
def canonicalize_patient(text: str) -> str:
    """Return an identifier without letter case, punctuation or leading zeros, or "" for a placeholder such as N/A."""
    text = unicodedata.normalize("NFKC", text).casefold().strip()
    if text in _MISSING_TEXTS:
        return ""
    # A hyphen separates adjacent numbers, so that 1-23 and 12-3 stay distinct.
    parts = re.split(r"(?<=\d)[\W_]+(?=\d)", _remove_number_format(text))
    identifier = re.sub(r"(?<!\d)0+(?=\d)", "", "-".join(map(_remove_punctuation, parts)))
    return "" if identifier in _MISSING_IDENTIFIERS else identifier


def _remove_number_format(text: str) -> str:
    """Return the digits of an integer that a spreadsheet has formatted. Any other text is unchanged."""
    if match := re.fullmatch(r"(\d)(?:[.,](\d+))?e\+(\d{1,3})", text):
        digits, length = match[1] + (match[2] or ""), int(match[3]) + 1
        if len(digits) < length:
            raise RowError("the patient was rounded to scientific notation; format the column as text and retype it")
        text = f"{digits[:length]}.{digits[length:]}0"
    elif re.fullmatch(r"[1-9]\d{0,2}\.000", text):
        raise RowError(f"the patient {text} may be {text[:-4]} or {text[:-4]}000; write it without the point")
    elif re.fullmatch(r"[1-9]\d{0,2}([., '’]\d{3})+", text):
        return _remove_punctuation(text)
    return re.sub(r"^(\d+)[.,]0+$", r"\1", text)


def find_patient_column(columns: Iterable[str]) -> str | None:
    """Return the column whose name unambiguously means the patient."""
    candidates = [column for column in columns if _PATIENT_NAME.fullmatch(_remove_punctuation(column))]
    return min(candidates, key=lambda name: (name != "patient", not name.startswith("patient")), default=None)


def check_unused_columns(
    source: str, rows: Sequence[Row], groups: Sequence[object], columns: Iterable[str], has_patient_column: bool
) -> None:
    """Raise an error if an unused column may identify a patient whose rows a split could separate.

    Args:
        source: The table's name.
        rows: The table's rows.
        groups: Each row's patient, or else its image.
        columns: The unused columns.
        has_patient_column: If true, only a second column with an unambiguous patient name is suspect.
    """
    suspects = []
    for column in columns:
        name = _remove_punctuation(column)
        is_named = bool(_PATIENT_NAME.fullmatch(name) or (not has_patient_column and _AMBIGUOUS_NAME.fullmatch(name)))
        if not is_named and (has_patient_column or _ATTRIBUTE_WORDS.search(column)):
            continue
        links = {
            (str(value).strip(), group)
            for row, group in zip(rows, groups, strict=True)
            if isinstance(value := row.cells.get(column), str | int | float)
        }
        if is_named or has_identifier_values(column, links):
            links = {(patient, group) for value, group in links if (patient := _canonicalize_leniently(value))}
            if len({patient for patient, _ in links}) < len(links):
                suspects.append(column)
    require(
        not suspects,
        f"{source} may identify patients in the column {format_columns(suspects)}: one value has several images, "
        "which a split could separate.\nName the patient column with --data.columns '{patient: COLUMN}', or state "
        "that there is none with --data.columns '{patient: null}'.",
    )


def has_identifier_values(column: str, links: set[tuple[str, object]]) -> bool:
    """Whether a column has one value for each image, and many distinct values that are formatted as identifiers."""
    links = {link for link in links if link[0]}
    values, image_count = {value for value, _ in links}, len({image for _, image in links})
    if len(values) < max(MIN_PATIENT_COUNT, image_count / MAX_IMAGES_PER_PATIENT) or len(links) > 1.5 * image_count:
        return False
    if re.search(f"(?:^|_){_IDENTIFIER}$", column):
        return True
    pattern = re.compile(r"[^\W\d][\w-]*\d[\w-]*|0\d+|\d{5,}|(?!\d{4}-\d\d-\d\d$)[\da-f-]{8,}", re.IGNORECASE)
    return 2 * sum(bool(len(value) < 100 and pattern.fullmatch(value)) for value in values) > len(values)


def _canonicalize_leniently(text: str) -> str:
    try:
        return canonicalize_patient(text)
    except RowError:
        return text


def _remove_punctuation(text: str) -> str:
    return re.sub(r"[\W_]", "", text)
