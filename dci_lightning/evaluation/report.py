"""Reports as HTML and Markdown. Every string is plain text, which is escaped when it is rendered."""

import base64
import html
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from tabulate import tabulate

from dci_lightning.evaluation.differences import Difference
from dci_lightning.utils.errors import escape_control_characters

INCLUDES_ZERO_MARKER = "†"
PARTIAL_MARKER = "*"
GLOSSARY = {
    "accuracy": "The share of predictions that equal an accepted answer, ignoring case, spacing and a final period.",
    "normalized": "Accuracy that also ignores punctuation, articles and the spelling of numbers up to ten.",
    "extracted": "Accuracy of the one answer that a prediction gives, without its reasoning, markup or sentence.",
    "open": "Questions with a free-form answer.",
    "closed": "Questions with a fixed set of answers, such as yes or no.",
    "token F1": "For open questions, the harmonic mean of the precision and the recall of the predicted words.",
    "token recall": "For open questions, the percentage of the reference answer's words that the prediction contains.",
    "sensitivity": "Accuracy on the questions whose answer is yes, or whose finding is present.",
    "specificity": "Accuracy on the questions whose answer is no, or whose finding is absent.",
    "AUROC": "The probability that a question whose answer is yes gets a higher score than one whose answer is no.",
    "AUPRC": "The area under the precision-recall curve, as average precision. Chance is the prevalence.",
    "prevalence": "The percentage of a finding's questions in which it is present.",
    "difference": "One model's accuracy minus another's on the same questions, in percentage points.",
    "interval": "A 95% confidence interval. Its independent units are patients, or images if no patients are named.",
    "cluster": "The questions that are linked by a patient or by an identical image.",
    "seed": "One repetition of training, with its own initial weights and batch order.",
    "epoch": "One pass over the training questions.",
    "worst group": "The value of a metadata column with the lowest accuracy.",
    "question-only": "A linear model of the question's words, which never sees the image.",
    "kernel ridge": "A closed-form model on the frozen encoders' features of the question and the image.",
    INCLUDES_ZERO_MARKER: "The interval includes zero, so the data does not show a difference.",
}
STYLE = (
    ":root{color-scheme:light dark}"
    "body{font:16px/1.45 system-ui,sans-serif;max-width:72em;margin:1em auto;padding:0 1em;overflow-wrap:break-word}"
    "h1{font-size:1.6em}h2{font-size:1.25em}h3{font-size:1.05em}dt{font-weight:600}dd{margin:0 0 .5em}"
    "img{display:block;max-width:100%;margin:1em 0;background:#fff}.table{overflow-x:auto;margin:1em 0}"
    "table{border-collapse:collapse;font-size:.9em;font-variant-numeric:tabular-nums}"
    "td,th{padding:.3em .6em;border-bottom:1px solid #8885;text-align:right}td{white-space:nowrap}"
    "tr>:first-child{position:sticky;left:0;background:Canvas;text-align:left;white-space:normal;"
    "max-width:38vw;padding-left:0}"
)


class Table(NamedTuple):
    """Rows that map each column's header to a cell. `title` may be empty."""

    title: str
    rows: Sequence[Mapping[str, str]]

    def get_cells(self) -> list[list[str]]:
        """Return the header and the rows, without the columns that are empty in every row."""
        columns = dict.fromkeys(column for row in self.rows for column in row)
        headers = [column for column in columns if any(row.get(column) for row in self.rows)]
        return [headers, *([row.get(column, "") for column in headers] for row in self.rows)]


class Figure(NamedTuple):
    """An image, which only the HTML page shows."""

    description: str
    data: bytes
    media_type: str = "image/svg+xml"


class Section(NamedTuple):
    title: str
    notes: Sequence[str] = ()
    tables: Sequence[Table] = ()
    figures: Sequence[Figure] = ()


@dataclass
class Report:
    """A page of sections, followed by the definitions of the terms that it uses.

    Attributes:
        notes: The paragraphs before the first section.
        glossary: Definitions by term, which extend or replace those in `GLOSSARY`.
    """

    title: str
    notes: Sequence[str] = ()
    sections: Sequence[Section] = ()
    glossary: Mapping[str, str] = field(default_factory=dict)

    def find_used_terms(self) -> dict[str, str]:
        text = "\n".join(self._iterate_texts())
        return {
            term: definition
            for term, definition in {**GLOSSARY, **self.glossary}.items()
            if re.search(rf"(?<!\w){re.escape(term)}s?(?!\w)", text, re.IGNORECASE)
        }

    def render_html(self) -> str:
        parts = [
            '<!doctype html><html lang="en"><meta charset="utf-8">',
            '<meta name="viewport" content="width=device-width, initial-scale=1">',
            f"{_create_element('title', self.title)}<style>{STYLE}</style>{_create_element('h1', self.title)}",
            *(_create_element("p", note) for note in self.notes),
        ]
        for section in self.sections:
            parts += [_create_element("h2", section.title), *(_create_element("p", note) for note in section.notes)]
            parts += [_render_html_table(table) for table in section.tables if table.rows]
            for description, data, media_type in section.figures:
                source = f"data:{media_type};base64,{base64.b64encode(data).decode()}"
                parts.append(f'<img alt="{html.escape(description)}" src="{html.escape(source)}">')
        if terms := self.find_used_terms():
            entries = (_create_element("dt", term) + _create_element("dd", text) for term, text in terms.items())
            parts += ["<h2>Terms</h2><dl>", *entries, "</dl>"]
        return "\n".join([*parts, "</html>\n"])

    def render_markdown(self) -> str:
        parts = [f"# {_escape_markdown(self.title)}", *map(_escape_paragraph, self.notes)]
        for section in self.sections:
            parts += [f"## {_escape_markdown(section.title)}", *map(_escape_paragraph, section.notes)]
            for table in (table for table in section.tables if table.rows):
                parts += [f"### {_escape_markdown(table.title)}"] * bool(table.title)
                parts.append(render_markdown_table(table))
        if terms := self.find_used_terms():
            entries = (f"- **{_escape_markdown(term)}**: {_escape_markdown(text)}" for term, text in terms.items())
            parts += ["## Terms", "\n".join(entries)]
        return "\n\n".join(parts) + "\n"

    def _iterate_texts(self) -> Iterator[str]:
        yield from (self.title, *self.notes)
        for section in self.sections:
            yield from (section.title, *section.notes)
            for table in (table for table in section.tables if table.rows):
                yield from (table.title, *(cell for row in table.get_cells() for cell in row))


def render_markdown_table(table: Table) -> str:
    headers, *rows = ([_escape_markdown(cell) for cell in row] for row in table.get_cells())
    return tabulate(rows, headers, "github", disable_numparse=True)


def format_estimate(value: float, interval: Sequence[float]) -> str:
    """Return a value with its interval, such as "71.2 (66.0-75.9)"."""
    return "{:.1f} ({:.1f}-{:.1f})".format(value, *interval)


def format_difference(difference: Difference) -> str:
    """Return the difference with its interval, and a marker if that includes zero."""
    return "{:+z.1f} ({:+z.1f} to {:+z.1f})".format(*difference) + f" {INCLUDES_ZERO_MARKER}" * difference.includes_zero


def convert_to_line(text: str) -> str:
    return escape_control_characters(" ".join(text.split()))


def _create_element(tag: str, text: str) -> str:
    return f"<{tag}>{html.escape(convert_to_line(text))}</{tag}>"


def _render_html_table(table: Table) -> str:
    rows = "\n".join(
        f"<tr>{''.join(_create_element('td' if index else 'th', cell) for cell in row)}</tr>"
        for index, row in enumerate(table.get_cells())
    )
    heading = _create_element("h3", table.title) if table.title else ""
    return f'{heading}<div class="table" tabindex="0"><table>\n{rows}\n</table></div>'


def _escape_markdown(text: str) -> str:
    # An underscore inside a word is not emphasis.
    return re.sub(r"[\\`*|<>\[\]&~#$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", convert_to_line(text))


def _escape_paragraph(text: str) -> str:
    """Also escape a leading list marker."""
    return re.sub(r"^(\d+(?=[.)]( |$))|(?=[-+]))", r"\1\\", _escape_markdown(text))
