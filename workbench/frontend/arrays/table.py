"""The functions and methods of numpy that a kernel knows. The manual's list is made from this."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from inspect import Signature, signature
from typing import Any, NamedTuple, TypeVar

F = TypeVar("F", bound=Callable[..., Any])


class Entry(NamedTuple):
    group: str
    #: Takes the parser, and then numpy's arguments under numpy's names.
    run: Callable[..., Any]
    signature: Signature


FUNCTIONS: dict[str, Entry] = {}
#: These take their array first.
METHODS: dict[str, Entry] = {}


def numpy(group: str, names: str = "", methods: str = "") -> Callable[[F], F]:
    """Declare what some functions, and some methods of arrays, do."""

    def declare(run: F) -> F:
        entry = Entry(group, run, signature(run))
        FUNCTIONS.update(dict.fromkeys(names.split(), entry))
        METHODS.update(dict.fromkeys(methods.split(), entry))
        return run

    return declare


def markdown() -> str:
    groups = defaultdict[str, list[str]](list)
    for name, entry in sorted(FUNCTIONS.items()):
        groups[entry.group].append(name)
    groups["Methods"] = sorted(METHODS)
    rows = (f"| {group} | `{' '.join(names)}` |" for group, names in sorted(groups.items()))
    return "\n".join(["| | Under `np.` |", "|---|---|", *rows])
