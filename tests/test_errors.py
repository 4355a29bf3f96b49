"""What IPython shows of an error: its message and the user's lines, but not the package's."""

import re

import pytest

import workbench as wb


def shown(action):
    with pytest.raises(wb.Error) as caught:
        action()
    return re.sub(r"\x1b\[\d+m", "", "\n".join(caught.value._render_traceback_())), caught.value


@pytest.mark.parametrize(
    "action",
    [
        lambda: wb.Schedule(wb.ops.matmul(4, 4, 4)).parallel("k"),
        lambda: wb.parse("def f(:"),
        lambda: wb.Schedule("text"),
    ],
)
def test_the_message_comes_first_and_no_line_of_the_package_follows(action):
    text, error = shown(action)
    head = f"{type(error).__name__}: {error}\n\n"
    assert text.startswith(head)
    lines = text.removeprefix(head).splitlines()
    assert len(lines) == 2 and all(__file__ in line for line in lines)
    assert "lambda: wb." in lines[1]


def test_a_cause_in_a_cell_is_kept():
    cell = {"__name__": "__main__"}
    exec("def mine():\n    return 1 / 0", cell)

    def wrapped():
        try:
            cell["mine"]()
        except ZeroDivisionError as error:
            raise wb.RunError("It failed.") from error

    assert "ZeroDivisionError: division by zero\n\nLine 2 of mine" in shown(wrapped)[0]
