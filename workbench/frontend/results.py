"""How a kernel says what its function returns. The results are its last parameters.

This is kept in its annotations, so it passes through steps, text and records.
"""

from __future__ import annotations

from typing import Any, TypeAlias

#: The keys of the annotations. The second has pairs of a parameter and its default.
RETURNS, DEFAULTS = "returns", "defaults"
#: A `Spec` begins with one of these. The first four go on with the name of a parameter: a new
#: array, a numpy scalar, a Python number, or an argument that is handed back.
ARRAY, SCALAR, NUMBER, ARGUMENT = "array", "scalar", "number", "argument"
TUPLE, TEXT, NOTHING = "tuple", "text", "none"

Spec: TypeAlias = tuple[Any, ...]
