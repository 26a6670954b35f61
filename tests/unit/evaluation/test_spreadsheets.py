import csv
import io

from hypothesis import given
from hypothesis import strategies as st

from dci_lightning.evaluation.spreadsheets import format_csv


@given(st.text('=+-@ \t\r\n",;a肺\udcff'))
def test_no_cell_starts_a_formula_with_either_delimiter(text):
    contents = format_csv(["question", "answer"], [[text, text]]).encode().decode()
    for delimiter in ",;":
        _, row = csv.reader(io.StringIO(contents), delimiter=delimiter)
        assert not any(cell.lstrip().startswith(tuple("=+-@")) for cell in row)


def test_other_values_are_unchanged():
    contents = format_csv([*"abcd"], [['left, "upper" 肺', -0.5, None, ["x.png", "y.png"]]])
    assert [*csv.reader(io.StringIO(contents))][1] == ['left, "upper" 肺', "-0.5", "", '["x.png", "y.png"]']
