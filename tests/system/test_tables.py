import re

import pytest

from asr_core.system.tables import format_table


def read_cells(table):
    header, rule, *rows = table.split("\n")
    assert re.fullmatch(r"(\|:?-{3,}:?)+\|", rule)
    lines = (header, *rows)
    return [[cell.strip() for cell in re.split(r"(?<!\\)\|", line)[1:-1]] for line in lines]


@pytest.mark.parametrize("cell", ["007", "1e3", "50.00", "1,000", "nan", "True", "", None, 1 / 3])
def test_a_cell_is_shown_as_it_is_given(cell):
    assert read_cells(format_table(["1.0"], [[cell]])) == [["1.0"], [str(cell)]]


def test_no_text_breaks_a_row_or_reaches_the_terminal_as_a_command():
    table = format_table(["a|b", "c"], iter([["\x01", "x|y"], ["two\nlines", "\x1b[2J"]]))
    assert read_cells(table) == [[r"a\|b", "c"], [r"\x01", r"x\|y"], [r"two\nlines", r"\x1b[2J"]]


def test_a_table_without_rows_has_its_header():
    assert read_cells(format_table(["a", "b"], [])) == [["a", "b"]]
