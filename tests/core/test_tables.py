import csv
import io

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from lingo.core import tables


def Read(text):
    return list(csv.reader(io.StringIO(text, newline="")))


@pytest.mark.parametrize("cell", ["=SUM(A1)", "+a", "-a", "-1+2", "@a", "\ta", "\r=a", " =a"])
def test_a_formula_is_marked_as_text(cell):
    assert Read(tables.Csv([[cell, "b"]])) == [[f"'{cell}", "b"]]


def test_numbers_and_plain_text_stay_as_they_are():
    row = [-1, -0.25, "-1.5e-07", "-.5", 3, "a=b", ""]
    assert tables.Csv([row, ["caf\udce9"]]) == "-1,-0.25,-1.5e-07,-.5,3,a=b,\ncaf\\udce9\n"


@given(st.lists(st.lists(st.text('ab,"\r\n ').map("a{}".format), min_size=1)))
@example([["a\rb", "c\r"], ["d"]])
def test_no_cell_breaks_its_row(rows):
    assert Read(tables.Csv(rows)) == rows
