"""Convert a table's label columns to questions and answers.

- A binary column holds `1` and `0`, `yes` and `no`, or `true` and `false`. A list column holds JSON lists, or findings
    that `label_separator` divides, with at most 500 distinct ones. Any other column holds categories.
- An empty or `NA` cell is not asked about. `-1` is an error unless `uncertain_labels` is set.
- The label `No Finding` or `normal` becomes "Is there any finding?", with the opposite answer.
- With `vary_wording`, a quarter of the training questions are paraphrased, and a quarter of the yes/no ones are negated
    ("Is edema absent?"). `question_templates` replaces all of a label's wordings.
- A question's id is its row's id and its label, as in `17/Edema`.
"""

import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Literal

from dci_lightning.data.answers import is_yes_or_no, normalize_text
from dci_lightning.data.records import Record
from dci_lightning.datamodules.readers.answers import SEPARATOR_NAMES, infer_answer_type
from dci_lightning.datamodules.readers.lists import parse_list
from dci_lightning.datamodules.readers.metadata import unify_spellings
from dci_lightning.datamodules.readers.schema import Row, RowError, convert_to_text, normalize_column_name
from dci_lightning.datamodules.readers.wordings import ANY_FINDING, Wordings, create_wordings
from dci_lightning.utils.errors import UserError, quote_cell, require, summarize_items

UncertainLabels = Literal["ignore", "yes", "no"]
# A cell's text, or the items of a list. The empty string is a label that is not asked about.
LabelCell = str | tuple[str, ...]

MIN_FINDING_IMAGES = 50
UNCERTAIN = "-1"
BINARY_ANSWERS = {
    **dict.fromkeys(["1", "yes", "y", "true", "present", "positive"], "yes"),
    **dict.fromkeys(["0", "no", "n", "false", "absent", "negative"], "no"),
}
MISSING_TEXTS = frozenset(["na", "n/a", "#n/a", "nan", "null"])
# Labels that state the absence of every finding.
NORMAL_LABELS = frozenset(["no_finding", "no_findings", "normal", "none"])
# A list column gives one question for each of its labels about every row.
MAX_LIST_LABELS = 500
_NUMBER = re.compile(r"-?\d+(?:[.,]\d+)?")


class LabelReader:
    """Holds the label settings of `Table`.

    Attributes:
        constant_findings: The labels that have one answer in every row, once `create_questions` has run.
        wordings: The questions about each `Record.finding`, once `create_questions` has run.
    """

    def __init__(
        self,
        columns: Sequence[str],
        separator: str | None,
        templates: Mapping[str, str | list[str]],
        uncertain_labels: UncertainLabels | None,
    ) -> None:
        self.names = {normalize_column_name(column): column.strip() for column in columns}
        self.separator, self.uncertain_labels = separator, uncertain_labels
        self.templates = {
            normalize_column_name(name): [texts] if isinstance(texts, str) else texts
            for name, texts in templates.items()
        }
        require(all(self.templates.values()), "--data.question_templates has a label without a question.")
        self.wordings: dict[str, Wordings] = {}
        self.constant_findings: list[str] = []

    def read_cells(self, row: Row) -> list[LabelCell]:
        cells: list[LabelCell] = []
        for column in self.names:
            if (items := parse_list(row.cells.get(column))) is not None:
                cells.append(tuple(text for item in items if (text := convert_to_text(item, column))))
            elif (cell := _parse_cell(row.get_text(column), self.separator)) is None:
                raise RowError(
                    f"the {column} contains | or ;, so it may be a list; use --data.label_separator '|' or ';' "
                    "if it is, or --data.label_separator none if it is text"
                )
            elif cell == UNCERTAIN and self.uncertain_labels is None:
                raise RowError("a label is -1 (uncertain); set --data.uncertain_labels to ignore, yes or no")
            else:
                cells.append("" if cell == UNCERTAIN and self.uncertain_labels == "ignore" else cell)
        return cells

    def create_questions(
        self, records: Sequence[Record], cells: Sequence[Sequence[LabelCell]], include_unanswered: bool
    ) -> list[list[Record]]:
        """Return each row's questions. `records` and `cells` have one entry for each row, of all tables."""
        questions: list[list[Record]] = [[] for _ in records]
        label_keys: set[str] = set()
        for column, column_cells in zip(self.names.values(), zip(*cells, strict=True), strict=True):
            for label, answers, is_category in self._read_column(column, column_cells, records):
                finding, key = label, normalize_column_name(label)
                label_keys.add(key)
                if key in NORMAL_LABELS and key not in self.templates and not is_category:
                    finding, key = ANY_FINDING, normalize_column_name(ANY_FINDING)
                    answers = [answer and ("no" if answer == "yes" else "yes") for answer in answers]
                    label_keys.add(key)
                require(finding not in self.wordings, f"--data.label_columns gives the label {finding!r} twice.")
                texts = self.templates.get(key)
                wordings = Wordings(texts[0], texts[1:]) if texts else create_wordings(key, is_category)
                self.wordings[finding] = wordings
                if len(set(answers) - {""}) == 1:
                    self.constant_findings.append(finding)
                for row_questions, record, answer in zip(questions, records, answers, strict=True):
                    if answer or include_unanswered:
                        row_questions.append(_create_question(record, finding, wordings.plain, answer))
        unknown = sorted(self.templates.keys() - label_keys)
        require(
            not unknown,
            f"--data.question_templates names {summarize_items(unknown)}, but the labels are "
            f"{summarize_items(list(self.wordings), limit=30)}.",
        )
        shared = [text for text, count in Counter(w.plain for w in self.wordings.values()).items() if count > 1]
        require(not shared, f"Several labels have the question {shared}. Set --data.question_templates for each.")
        return questions

    def _read_column(
        self, column: str, cells: Sequence[LabelCell], records: Sequence[Record]
    ) -> Iterator[tuple[str, list[str], bool]]:
        """Yield each label of a column, its answer in each row, and whether the answers are categories."""
        require(any(cell != "" for cell in cells), f"The label column {column!r} is empty in every row.")
        texts = [cell for cell in cells if isinstance(cell, str)]
        if len(texts) < len(cells):
            yield from _read_list_column(column, cells)
            return
        answers = {text: BINARY_ANSWERS.get(text.casefold()) for text in set(texts) - {"", UNCERTAIN}}
        if all(answers.values()):
            answers[UNCERTAIN] = self.uncertain_labels
            yield column, [answers.get(text) or "" for text in texts], False
            return
        # 0, 1, 2 and 3a are grades, but 0, 1 and ? are a binary label with an invalid cell.
        others = {text for text, answer in answers.items() if not answer}
        is_binary = answers.keys() & {"0", "1"} or {"yes", "no"} <= set(answers.values())
        invalid = others if is_binary and not any(text[0].isdecimal() for text in others) else set()
        if rows := [
            f"{record.origin} ({quote_cell(text)})"
            for record, text in zip(records, texts, strict=True)
            if text in invalid or text == UNCERTAIN
        ]:
            raise UserError(
                f"The label column {column!r} mixes yes/no labels with categories: {summarize_items(rows)}. "
                "Use only 1, 0, -1 and empty cells, or only categories."
            )
        spellings = unify_spellings(texts)
        yield column, [spellings[text] for text in texts], True


def _read_list_column(column: str, cells: Sequence[LabelCell]) -> Iterator[tuple[str, list[str], bool]]:
    lists = [(cell,) if isinstance(cell, str) and cell else cell for cell in cells]
    spellings = unify_spellings((item for items in lists for item in items), normalize_column_name)
    labels = sorted(set(spellings.values()))
    require(
        len(labels) <= MAX_LIST_LABELS,
        f"The label column {column!r} lists {len(labels):,} distinct labels, and the limit is {MAX_LIST_LABELS}.",
    )
    label_sets: list[Collection[str] | None] = [None if row == "" else {spellings[i] for i in row} for row in lists]
    for label in labels:
        yield label, ["" if row is None else "yes" if label in row else "no" for row in label_sets], False


@lru_cache(maxsize=4096)
def _parse_cell(text: str, separator: str | None) -> LabelCell | None:
    """Return None for text that may be a list, when no separator is given."""
    text = text.replace("\N{MINUS SIGN}", "-")
    if text.casefold() in MISSING_TEXTS:
        return ""
    if _NUMBER.fullmatch(text) and (number := re.sub(r"[.,]0+$", "", text)).lstrip("-").isdecimal():
        return number
    if (delimiter := SEPARATOR_NAMES.get(separator or "", separator)) and delimiter in text:
        return tuple(item for part in text.split(delimiter) if (item := part.strip()))
    return None if separator is None and re.search("[|;]", text) else text


def _create_question(record: Record, finding: str, question: str, answer: str) -> Record:
    return replace(
        record,
        id=f"{record.id}/{finding}",
        question=question,
        answer=answer,
        answer_type=record.answer_type or infer_answer_type(answer),
        finding=finding,
    )


def mark_findings(records: Sequence[Record]) -> None:
    """In a table of only yes/no answers, a question that is asked about many images is a finding."""
    if all(is_yes_or_no(record.answer) for record in records):
        counts = Counter(question for question, _ in {(normalize_text(r.question), r.sources) for r in records})
        for record in records:
            if counts[question := normalize_text(record.question)] >= MIN_FINDING_IMAGES:
                record.finding = question
