"""What an exercise says of an answer."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from html import escape
from typing import Any

#: Beside each verdict, a notebook saves the answer under this type, for `workbench course grade`.
ANSWER = "application/vnd.loop-workbench.answer+json"
ANSWER_VERSION = 1

SOLVED, NOT_YET, WRONG, CANNOT_TELL = "Solved", "Not yet", "Wrong", "Cannot tell"
_COLOURS = {SOLVED: "#16a34a", NOT_YET: "#ca8a04", WRONG: "#ef4444", CANNOT_TELL: "#64748b"}


def banner(heading: str, text: str, colour: str) -> str:
    first, *rest = escape(text).splitlines() or [""]
    return (
        f'<div class="tex2jax_ignore mathjax_ignore" style="border-left:4px solid {colour};'
        f'background:{colour}1a;padding:6px 12px;white-space:pre-wrap">'
        f"<div><b>{heading}.</b> {first}</div>{''.join(f'<div>{x}</div>' for x in rest)}</div>"
    )


@dataclass(frozen=True, repr=False)
class Verdict:
    """What `Exercise.check` found. Only a right answer of the required structure is timed."""

    is_right: bool
    #: Whether it is known to reach the goal.
    is_fast: bool
    message: str
    speedup: float | None = None
    #: Whether the machine was too busy for `speedup` to be trusted.
    is_busy: bool = False
    #: The requirements that it does not meet.
    unmet: tuple[str, ...] = ()
    #: False if this machine cannot run the exercise at all.
    is_judged: bool = True
    _answer: Mapping[str, Any] | None = field(default=None, compare=False)

    @property
    def status(self) -> str:
        """One of "Solved", "Not yet", "Wrong" and "Cannot tell"."""
        if self.is_busy or not self.is_judged:
            return CANNOT_TELL
        return SOLVED if self.is_fast else NOT_YET if self.is_right else WRONG

    def __repr__(self) -> str:
        return f"{self.status}. {self.message}"

    def _repr_html_(self) -> str:
        return banner(self.status, self.message, _COLOURS[self.status])

    def _repr_mimebundle_(self, **_: object) -> dict[str, Any]:
        return {ANSWER: self._answer} if self._answer else {}
