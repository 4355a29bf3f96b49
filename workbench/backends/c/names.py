"""Users' names as C identifiers."""

from __future__ import annotations

import re
from collections.abc import Hashable, Iterable

from workbench.ir.operators import MATH
from workbench.ir.tree import fresh_name

_KEYWORDS = """
    alignas alignof and and_eq asm auto bitand bitor bool break case catch char class compl concept
    const consteval constexpr constinit const_cast continue co_await co_return co_yield decltype
    default delete do double dynamic_cast else enum explicit export extern false float for friend
    goto if inline int long main mutable namespace new noexcept not not_eq nullptr operator or
    or_eq private protected public register reinterpret_cast requires restrict return short signed
    sizeof static static_assert static_cast struct switch template this thread_local throw true try
    typedef typeid typename typeof union unsigned using virtual void volatile while xor xor_eq
    blockDim blockIdx gridDim threadIdx warpSize dim3 assert errno linux unix std
    EOF INFINITY NAN NULL stdin stdout stderr
"""
_RESERVED = frozenset(_KEYWORDS.split()) | {
    name + suffix for name in (*MATH, "fabs", "fmod", "fmax", "fmin") for suffix in ("", "f")
}
#: Our helpers, the implementation's names, CUDA's vector types, and the likes of INT_MAX.
_RESERVED_FORMS = re.compile(
    r"wb_|_|\d|$|cuda|u?(char|short|int|long|longlong|float|double)\d$|\w+_t$"
    r"|(M|FP|CUDA|CUDART|NV|HUGE|EXIT|SEEK)_|[A-Z0-9]+_(MAX|MIN|BIT|EPSILON)$"
)


class Names:
    """Gives each thing one identifier, which no keyword and no other thing has."""

    def __init__(self, taken: Iterable[str] = ()) -> None:
        self._taken = set(taken)
        self._given: dict[Hashable, str] = {}

    def __call__(self, thing: Hashable, wanted: str) -> str:
        if thing not in self._given:
            name = re.sub(r"[^A-Za-z0-9]+", "_", wanted)
            if name in _RESERVED or _RESERVED_FORMS.match(name):
                name = f"v_{name.strip('_')}_"
            self.fix(thing, fresh_name(name, self._taken))
        return self._given[thing]

    def fix(self, thing: Hashable, text: str) -> None:
        """Have `thing` go by exactly this text."""
        self._given[thing] = text
        self._taken.add(text)


def comment_text(text: str) -> str:
    """Any text, made harmless inside a comment of either kind."""
    return re.sub(r"[^A-Za-z0-9_ .,:()\[\]+=-]", "_", text)
