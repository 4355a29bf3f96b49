"""The errors that the package raises. `ScheduleError` lives beside the schedule."""

from __future__ import annotations

import linecache
import sys
import traceback
import warnings
from typing import Any

from workbench import services

_NOT_THE_USERS = {"workbench", "IPython", "ipykernel", *sys.stdlib_module_names} - {"__main__"}


class Error(Exception):
    """The base of every error that Loop Workbench raises on purpose."""

    def _repr_mimebundle_(self, **_: object) -> Any:
        return services.provided("display")(self)

    def _render_traceback_(self) -> list[str]:
        """What IPython shows: the message, then the user's own lines. `%debug` still sees all."""
        lines = [f"\x1b[31m{type(self).__name__}\x1b[0m: {self}", *_users_lines(self)]
        if self.__cause__ and (own := _users_lines(self.__cause__, "__main__")):
            cause = traceback.format_exception_only(self.__cause__)[-1].strip()
            lines += ["", f"It comes from {cause}", *own]
        return lines


def _users_lines(error: BaseException, only: str = "") -> list[str]:
    """The lines that led to an error, outside of this package and what runs or wraps its calls."""
    lines = []
    for frame, number in traceback.walk_tb(error.__traceback__):
        module, code = str(frame.f_globals.get("__name__")), frame.f_code
        if module.partition(".")[0] in _NOT_THE_USERS or only not in ("", module):
            continue
        place = "the cell" if code.co_name == "<module>" else code.co_name
        place = place if module == "__main__" else code.co_filename
        text = linecache.getline(code.co_filename, number).strip()
        lines.append(f"Line {number} of {place}:  {text}")
    return [""] * bool(lines) + lines


class ParseError(Error):
    """Text that is not a valid kernel or trace. Lines and columns count from 1."""

    def __init__(
        self, reason: str, line: int = 1, column: int = 1, text: str = "", filename: str = ""
    ) -> None:
        super().__init__(reason, line, column, text, filename)
        self.reason = reason
        self.line = line
        self.column = column
        self.text = text
        self.filename = filename
        #: The further reasons for which the same function is refused.
        self.others: tuple[ParseError, ...] = ()

    @staticmethod
    def of_several(errors: list[ParseError]) -> ParseError:
        """The first of some errors, which shows them all."""
        errors[0].others = tuple(errors[1:])
        return errors[0]

    def warn(self) -> None:
        """Report it, and go on."""
        warnings.warn_explicit(str(self), UserWarning, self.filename or "kernel", self.line)

    def __str__(self) -> str:
        return "\n\n".join(each._own_text() for each in (self, *self.others))

    def _own_text(self) -> str:
        place = f"line {self.line}, column {self.column}"
        message = f"{self.filename + ', ' if self.filename else ''}{place}: {self.reason}"
        shown = self.text.strip()
        if not shown or len(shown) > 200:
            return message
        indent = len(self.text) - len(self.text.lstrip())
        return f"{message}\n\n    {shown}\n    {' ' * max(self.column - 1 - indent, 0)}^"


class ArgumentError(Error, ValueError, TypeError):
    """An argument that does not fit the function or kernel that received it."""


class BuildError(Error):
    """A kernel that cannot be compiled for the chosen target."""


class RunError(Error):
    """A failure while a kernel runs."""


class BoundsError(RunError, IndexError):
    """An index that turned out, at run time, to lie outside its buffer."""
