"""What stays outside the language, and what to write in its place."""

from __future__ import annotations

import ast
import difflib

from workbench.frontend.arrays.table import FUNCTIONS

_RANDOM = "random numbers are not supported; draw them before the call, and pass them in"
_LINALG = "is not supported; write its loops, or call it outside and pass its result in"
COMPLEX = "complex numbers are not supported; pass the real and imaginary parts as two arrays"
LISTS = "lists that change are not supported; make an array with np.empty, and assign to it"
_DEPENDS = "has a length that depends on the data; use a mask, with np.where or a reduction"

#: By the start of a dotted name.
_ADVICE = {
    "numpy.linalg.norm": "np.linalg is not supported; write np.sqrt((x * x).sum())",
    "numpy.linalg": f"np.linalg {_LINALG}",
    "numpy.fft": f"np.fft {_LINALG}",
    "scipy": f"scipy {_LINALG}",
    "numpy.random": _RANDOM,
    "random": _RANDOM,
    **dict.fromkeys(("cmath", "builtins.complex", "numpy.complex64", "numpy.complex128"), COMPLEX),
    **dict.fromkeys(("builtins.list", "numpy.append", "numpy.insert", "numpy.delete"), LISTS),
    **{
        f"numpy.{x}": f"np.{x} {_DEPENDS}" for x in ("nonzero", "flatnonzero", "argwhere", "unique")
    },
    "builtins.print": "a kernel cannot print; return the value, and print that",
    **{
        f"numpy.{name}": f"np.{name} is not supported; count in a loop, as in `counts[bin] += 1`"
        for name in ("histogram", "bincount")
    },
}
LIST_METHODS = ("append", "extend", "insert", "pop", "remove")
#: By the kind of a node.
SYNTAX: dict[type, str] = {
    **dict.fromkeys(
        (ast.ListComp, ast.GeneratorExp),
        "comprehensions are not supported; write a `for` loop, or an expression over arrays",
    ),
    **dict.fromkeys(
        (ast.Dict, ast.Set, ast.DictComp, ast.SetComp),
        "dictionaries and sets are not supported; use variables, or return a tuple",
    ),
    **dict.fromkeys(
        (ast.Lambda, ast.FunctionDef),
        "a kernel cannot define functions; define this one outside, and call it",
    ),
    ast.Try: "`try` is not supported; test with `if`",
    ast.With: "`with` is not supported; put it around the call",
    ast.Global: "a kernel cannot change a global; return the value",
    ast.Nonlocal: "a kernel cannot change a variable outside it; return the value",
}


def advice_for(dotted: str) -> str | None:
    """Why a name of some library is refused, if it always is."""
    return next((it for x, it in _ADVICE.items() if f"{dotted}.".startswith(f"{x}.")), None)


def unknown_function(name: str) -> str:
    close = difflib.get_close_matches(name, FUNCTIONS, n=1, cutoff=0.8)
    advice = f"did you mean np.{close[0]}?" if close else "write its loops, or pass its result in"
    return f"np.{name} is not supported; {advice}"
