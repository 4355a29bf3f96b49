"""A function that takes its types from each call."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from functools import update_wrapper
from types import FunctionType
from typing import Any, NamedTuple

import numpy as np

from workbench import services
from workbench.errors import ArgumentError, BoundsError
from workbench.frontend.arrays.reading import CallFindings, FunctionReader, leaves_of
from workbench.frontend.captures import Capture, Definition
from workbench.frontend.foreign import borrowed
from workbench.frontend.statements import read_function
from workbench.ir.dtypes import DType
from workbench.ir.index import MAX_SIZE, Index
from workbench.ir.program import Kernel, Untyped
from workbench.ir.sizes import unmet_requirement, with_sizes
from workbench.pytorch import untraced

_MAX_REMEMBERED = 4096
_NUMBERS = (bool, int, float, np.number, np.bool_)
#: Arguments that choose the code, and that a kernel never sees.
_OPTIONS = (str, type(None), type, np.dtype, DType)
#: The types of the arguments whose values may choose the kernel, and of those whose values cannot.
_BY_VALUE = frozenset({int, bool, str, type(None), np.int32, np.int64})
_BY_TYPE = frozenset({float, np.float32, np.float64})


class _Variant(NamedTuple):
    """A kernel, and where a call has its sizes."""

    kernel: Kernel
    #: For each size: its argument, and the axis, or None if it is that number.
    sources: Mapping[str, tuple[str, int | None]]
    #: What some of those must be, in terms of the others.
    solved: Mapping[str, Index]

    def sizes(self, leaves: Mapping[str, Any]) -> dict[str, int]:
        return {
            name: int(leaves[leaf]) if axis is None else leaves[leaf].shape[axis]
            for name, (leaf, axis) in self.sources.items()
        }

    def shown_by(self, leaves: Mapping[str, Any]) -> Kernel:
        """The kernel, with the sizes and numbers of some call as its example."""
        sizes, names = self.sizes(leaves), dict(self.kernel.example)
        example = ((x, sizes[x] if x in sizes else np.asarray(leaves[x]).item()) for x in names)
        return replace(self.kernel, example=tuple(example))

    def objection(self, leaves: Mapping[str, Any]) -> str | None:
        """Why it does not serve a call, if it does not."""
        sizes = self.sizes(leaves)
        values = {name: Index.of(value) for name, value in sizes.items()}
        if any(with_sizes(it, values) != values[name] for name, it in self.solved.items()):
            return "the lengths do not agree"
        return unmet_requirement(self.kernel, sizes)


def _key(value: Any) -> Any:
    """All of an argument that has a say in the kernel, or None if that is not quickly told."""
    kind = type(value)
    if kind is np.ndarray:
        return value.dtype, value.shape, value.strides
    return kind if kind in _BY_TYPE else (kind, value) if kind in _BY_VALUE else None


def _kind(value: Any) -> Any:
    """All of an argument that has a say in the kernel, but for its sizes."""
    if type(value) is np.ndarray:
        return value.dtype, value.ndim, value.flags.c_contiguous
    if type(value) is tuple:
        return tuple(map(_kind, value))
    if isinstance(value, (bool, np.bool_, *_OPTIONS)):
        return type(value), value
    return type(value), isinstance(value, int | np.integer) and abs(int(value)) > MAX_SIZE


class UntypedFunction(Untyped):
    """What `@wb.kernel` makes of a function without types. It is called as that function is."""

    def __init__(self, function: FunctionType, read: Callable[[Capture], Definition]) -> None:
        update_wrapper(self, function, updated=())
        #: The function itself, under the name that numba gives it.
        self.py_func = function
        self._read = read
        self._signature = inspect.signature(function)
        given = self._signature.parameters.values()
        self._names = [each.name for each in given]
        self._count = len(given) if all(x.kind is not x.KEYWORD_ONLY for x in given) else -1
        self._forget()

    def _forget(self) -> None:
        self._variants: dict[Any, list[_Variant]] = {}
        #: By all that `_key` tells of a call: its kernel, and the arguments that this takes.
        self._known: dict[Any, tuple[Kernel, list[int]]] = {}
        #: The global names that a reading looked up, and what they stood for.
        self._bindings: list[tuple[Mapping[str, Any], str, Any]] = []

    def __repr__(self) -> str:
        return f"<{self.__name__}{self._signature}, which takes its types from each call>"

    def __reduce__(self) -> str:
        return self.py_func.__qualname__

    def for_arguments(self, /, *arguments: Any, **named: Any) -> Kernel:
        """The kernel that a call with these arguments runs. Its results are its last parameters."""
        variant, leaves = self._variant_for(self._bound(arguments, named))
        return variant.shown_by(leaves)

    @untraced
    def __call__(self, /, *arguments: Any, **named: Any) -> Any:
        if named or len(arguments) != self._count:
            arguments = self._bound(arguments, named)
        key = tuple(map(_key, arguments))
        if self._is_current() and (known := self._known.get(key)):
            return services.provided("call")(known[0], [arguments[n] for n in known[1]], {})
        kernel = self._variant_for(arguments)[0].kernel
        # Another library's array is passed as it came, so that its owner learns of writes.
        leaves = dict(leaves_of(dict(zip(self._names, arguments, strict=True))))
        given = {param.name: leaves[param.name] for param in kernel.params if param.name in leaves}
        if None not in key:
            if len(self._known) >= _MAX_REMEMBERED:
                self._known.clear()
            self._known[key] = kernel, [self._names.index(name) for name in given]
        return services.provided("call")(kernel, [*given.values()], {})

    def _is_current(self) -> bool:
        for scope, name, value in self._bindings:
            if scope.get(name) is not value:
                self._forget()
                return False
        return True

    def _bound(self, arguments: Sequence[Any], named: Mapping[str, Any]) -> tuple[Any, ...]:
        try:
            bound = self._signature.bind(*arguments, **named)
        except TypeError as error:
            raise ArgumentError(f"This call does not fit {self.__name__}: {error}.") from None
        bound.apply_defaults()
        return tuple(bound.arguments.values())

    def _usable(self, name: str, value: Any) -> Any:
        if isinstance(value, tuple):
            return tuple(self._usable(name, each) for each in value)
        if isinstance(value, (*_NUMBERS, *_OPTIONS, complex)):
            return np.complex128(value) if isinstance(value, complex) else value
        what = f"Argument {name} of {self.__name__}"
        if isinstance(value, np.matrix | np.ma.MaskedArray):
            raise ArgumentError(f"{what} has operators of its own; pass np.asarray({name}).")
        array = None if isinstance(value, list | bytes) else borrowed(value, what)
        if not isinstance(array, np.ndarray):
            raise ArgumentError(
                f"{what} must be an array, a number, a string, None or a tuple of those, not "
                f"{type(value).__name__}; use np.asarray({name})."
            )
        return np.asarray(array)

    def _variant_for(self, arguments: Sequence[Any]) -> tuple[_Variant, dict[str, Any]]:
        """What serves a call, and the arguments by name."""
        self._is_current()
        given = {x: self._usable(x, it) for x, it in zip(self._names, arguments, strict=True)}
        leaves = dict(leaves_of(given))
        variants = self._variants.setdefault(_kind(tuple(given.values())), [])
        variant = next((each for each in variants if not each.objection(leaves)), None)
        if variant is None:
            variant = self._new_variant(given, not variants)
            if reason := variant.objection(leaves):
                raise BoundsError(f"An index lies outside its array: {reason}.")
            variants.append(variant)
        return variant, leaves

    def _new_variant(self, given: Mapping[str, Any], is_first: bool) -> _Variant:
        parameters = self._signature.parameters.values()
        findings = CallFindings(
            arguments=given, is_first=is_first, defaults={x.name: x.default for x in parameters}
        )
        with closing(Capture()) as capture:
            kernel, notes = read_function(self._read(capture), FunctionReader, {}, findings)
        self._bindings += capture.bindings
        for note in {each.line: each for each in notes}.values():
            note.warn()
        solved = {x: it for x, it in findings.solved.items() if x in findings.sources}
        return _Variant(kernel, findings.sources, solved)
