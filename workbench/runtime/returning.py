"""Calling a kernel as the function that it was read from: with defaults, and for its results."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from operator import itemgetter
from typing import Any

import numpy as np

from workbench.errors import ArgumentError
from workbench.frontend import results
from workbench.ir.index import Index
from workbench.ir.sizes import sizes_in, with_sizes
from workbench.pytorch import untraced
from workbench.runtime.arguments import Array, checked_arrays, in_order
from workbench.runtime.executable import Executable
from workbench.runtime.sizes import sizes_of_call

_MAX_REMEMBERED = 4096


def as_function(built: Executable) -> Executable:
    """A build that returns what its kernel's function does, if that is anything."""
    notes = dict(built.kernel.annotations)
    is_function = any(type(notes.get(key)) is tuple for key in (results.RETURNS, results.DEFAULTS))
    return Returning(built) if is_function and not isinstance(built, Returning) else built


class Returning(Executable):
    """A call may leave out the parameters that are results, and then gets new arrays."""

    def __init__(self, built: Executable) -> None:
        super().__init__(built.kernel, built.target)
        self.built, self.original = built, built.original
        notes, params = dict(built.kernel.annotations), built.kernel.params
        self._positions = {param.name: n for n, param in enumerate(params)}
        self._first = len(params)
        self._value = self._maker(notes.get(results.RETURNS, (results.NOTHING,)))
        self._defaults = dict(notes.get(results.DEFAULTS, ()))
        self._inputs = replace(built.kernel, params=params[: self._first])
        sizes = {size.name for size in sizes_in(built.kernel)}
        self._is_size = [param.is_scalar and param.name in sizes for param in self._inputs.params]
        self._shapes: dict[tuple[Any, ...], list[tuple[tuple[int, ...], Any]]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Returning, (self.built,)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.built, name)

    def _maker(self, spec: results.Spec) -> Callable[[Sequence[Any]], Any]:
        """What turns all the arguments of a run into the function's value."""
        match spec:
            case (results.NOTHING,):
                return lambda _: None
            case (results.TEXT, text):
                return lambda _: text
            case (results.TUPLE, *items):
                makers = [*map(self._maker, items)]
                return lambda arrays: tuple([make(arrays) for make in makers])
            case (kind, str(name)) if name in self._positions:
                position = self._positions[name]
                self._first = (
                    self._first if kind == results.ARGUMENT else min(self._first, position)
                )
                if kind == results.NUMBER:
                    return lambda arrays: arrays[position].item()
                if kind == results.SCALAR:
                    return lambda arrays: arrays[position][()]
                return itemgetter(position)
        raise ArgumentError(f"The annotation `returns` of {self.kernel.name} cannot hold {spec}.")

    def run(self, arrays: Sequence[Array]) -> None:
        self.built.run(arrays)

    def timer(self, arrays: Sequence[Array]) -> Callable[[int], float]:
        return self.built.timer(arrays)

    def sources(self) -> Mapping[str, Callable[[], str]]:
        return self.built.sources()

    def checked(self, given: Sequence[Any]) -> list[Array]:
        return self.built.checked(given)

    def arrays_to_try(self, given: Sequence[Any], sizes: Mapping[str, Any] | None) -> list[Array]:
        return self.built.arrays_to_try(given and self.completed(given, {}), sizes)

    def completed(self, given: Sequence[Any], named: Mapping[str, Any]) -> Sequence[Any]:
        """An argument for every parameter."""
        if named or len(given) != self._first:
            if len(given) + len(named) == len(self.kernel.params):
                return in_order(self.kernel, given, named)
            rest = [param.name for param in self._inputs.params[len(given) :]]
            missing = {name: self._defaults[name] for name in rest if name in self._defaults}
            given = in_order(self._inputs, given, {**missing, **named})
        pairs = zip(given, self._is_size, strict=True)
        key = tuple([repr(x) if is_size else getattr(x, "shape", None) for x, is_size in pairs])
        if (shapes := self._shapes.get(key)) is None:
            shapes = self._result_shapes(given)
            if len(self._shapes) >= _MAX_REMEMBERED:
                self._shapes.clear()
            if all(
                x is not None or not p.shape for x, p in zip(key, self._inputs.params, strict=True)
            ):
                self._shapes[key] = shapes
        return [*given, *[np.empty(*each) for each in shapes]]

    def _result_shapes(self, given: Sequence[Any]) -> list[tuple[tuple[int, ...], Any]]:
        found = sizes_of_call(self._inputs, checked_arrays(self._inputs, given))
        sizes = {name: Index.of(value) for name, value in found.items()}
        return [
            (tuple(max(with_sizes(x, sizes).constant, 0) for x in param.lengths), param.dtype.numpy)
            for param in self.kernel.params[self._first :]
        ]

    @untraced
    def __call__(self, *arrays: Any, **named: Any) -> Any:
        every = self.completed(arrays, named)
        self.built(*every)
        return self._value(every)
