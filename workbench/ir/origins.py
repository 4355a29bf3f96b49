"""Where a kernel came from. None of this is part of its identity, its text or its records."""

from __future__ import annotations

from typing import NamedTuple


class Listing(NamedTuple):
    """The source of one function: a kernel's own, or one that it inlines."""

    function: str
    #: The number that the first of its lines has in its file or cell.
    first_line: int
    lines: tuple[str, ...]


class SourceLine(NamedTuple):
    """The statement that a block or a loop stands for."""

    listing: Listing
    number: int

    @property
    def text(self) -> str:
        return self.listing.lines[self.number - self.listing.first_line]

    def __repr__(self) -> str:
        return f"<line {self.number}, in {self.listing.function}: {self.text.strip()}>"
