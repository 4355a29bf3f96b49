"""Named sizes, and kernels that wait for them."""

from __future__ import annotations

import ast
import operator
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import numpy as np

from workbench.errors import ArgumentError, ParseError
from workbench.frontend.expressions import ExpressionParser
from workbench.frontend.source import Source
from workbench.frontend.statements import read_function
from workbench.ir.index import Index
from workbench.ir.program import Kernel

_OPERATORS = ("add", "sub", "mul", "floordiv", "mod", "truediv", "pow")


class Size:
    """A size that is fixed later, or arithmetic on such sizes."""

    def __init__(self, name: str, parts: tuple[Any, ...] = ()) -> None:
        self.name = name
        self._parts = parts

    def __repr__(self) -> str:
        return self.name

    @property
    def open_names(self) -> list[str]:
        if not self._parts:
            return [self.name]
        return [name for part in self._parts for name in open_names(part)]

    def resolve(self, sizes: Mapping[str, int]) -> Any:
        if not self._parts:
            return sizes[self.name]
        try:
            return getattr(operator, self.name)(*(resolved(part, sizes) for part in self._parts))
        except ZeroDivisionError:
            raise ArgumentError(f"With the sizes {dict(sizes)}, a size divides by zero.") from None


def _define(name: str) -> None:
    setattr(Size, f"__{name}__", lambda self, other: Size(name, (self, other)))
    setattr(Size, f"__r{name}__", lambda self, other: Size(name, (other, self)))


for _name in _OPERATORS:
    _define(_name)


def sizes(names: str) -> Any:
    """Named sizes for shapes and loop bounds: `M, N = sizes("M N")`, or `N = sizes("N")`."""
    words = names.replace(",", " ").split() if isinstance(names, str) else []
    if not words or not all(word.isidentifier() for word in words):
        raise ArgumentError(f'sizes takes names in one string, as in "M N", not {names!r}.')
    made = tuple(Size(word) for word in words)
    return made if len(made) > 1 else _OneSize(words[0])


class _OneSize(Size):
    def __iter__(self) -> Any:
        # Both `N = sizes("N")` and `(N,) = sizes("N")` work.
        yield Size(self.name)


def open_names(value: Any) -> list[str]:
    if isinstance(value, tuple | list):
        return [name for each in value if isinstance(each, Size) for name in each.open_names]
    return value.open_names if isinstance(value, Size) else []


def resolved(value: Any, known: Mapping[str, int]) -> Any:
    if isinstance(value, tuple | list) and open_names(value):
        return tuple(resolved(each, known) for each in value)
    return value.resolve(known) if isinstance(value, Size) else value


def define(source: Source, node: ast.FunctionDef, scope: Mapping[str, Any]) -> Kernel | Template:
    """Read a function, capturing what it names from `scope`."""
    used = dict.fromkeys(each.id for each in ast.walk(node) if isinstance(each, ast.Name))
    captured = {name: scope[name] for name in used if name in scope}
    if any(open_names(value) for value in captured.values()):
        return Template(source, node, captured)
    return read_function(source, node, captured)


class Template:
    """A kernel with open sizes. `specialize` fixes them, and a call takes them from the arrays."""

    def __init__(self, source: Source, node: ast.FunctionDef, captured: Mapping[str, Any]) -> None:
        self.name = node.name
        self._source = source
        self._node = node
        self._captured = captured
        self._kernels: dict[tuple[int, ...], Kernel] = {}
        self._by_shapes: dict[tuple[tuple[int, ...], ...], Kernel] = {}
        #: The names of the open sizes.
        self.sizes = tuple(
            dict.fromkeys(n for value in captured.values() for n in open_names(value))
        )
        self._check_language()

    def _check_language(self) -> None:
        """Report now what is wrong whatever the sizes are: the same error for unlike ones."""
        errors = []
        for size in (48, 61):
            try:
                read_function(
                    self._source, self._node, self._scope(dict.fromkeys(self.sizes, size))
                )
                return
            except ParseError as error:
                errors.append(error)
            except ArgumentError:
                return
        if errors[0].reason == errors[1].reason and "outside" not in errors[0].reason:
            raise errors[0]

    def _scope(self, known: Mapping[str, int]) -> dict[str, Any]:
        return {name: resolved(value, known) for name, value in self._captured.items()}

    def specialize(self, **given: int) -> Kernel:
        """The kernel with every size fixed."""
        if set(given) != set(self.sizes):
            raise ArgumentError(
                f"{self.name} has the open sizes {', '.join(self.sizes)}, "
                f"but got {', '.join(given) or 'none'}."
            )
        for name, size in given.items():
            if isinstance(size, bool) or not isinstance(size, int | np.integer) or size < 0:
                raise ArgumentError(f"The size {name} must be a whole number, not {size!r}.")
        key = tuple(int(given[name]) for name in self.sizes)
        if key not in self._kernels:
            scope = self._scope(dict(zip(self.sizes, key, strict=True)))
            self._kernels[key] = read_function(self._source, self._node, scope)
        return self._kernels[key]

    @property
    def mod(self) -> NoReturn:
        example = ", ".join(f"{name}=64" for name in self.sizes)
        raise ArgumentError(
            f"{self.name} has open sizes. Fix them: {self.name}.specialize({example})."
        )

    def script(self) -> str:
        """The source, with its sizes and captured numbers declared."""
        probe = dict.fromkeys(self.sizes, 1)
        lines = [f'{", ".join(self.sizes)} = wb.sizes("{" ".join(self.sizes)}")']
        for name, value in self._captured.items():
            if isinstance(value, int | float) and name not in probe:
                lines.append(f"{name} = {value!r}")
        return "\n".join([*lines, "", ast.unparse(self._node), ""])

    def __repr__(self) -> str:
        return self.script()

    def __call__(self, *arrays: Any, **named: Any) -> None:
        """Run in place, with sizes taken from the arrays."""
        params = [*self._node.args.posonlyargs, *self._node.args.args]
        names = [param.arg for param in params]
        if len(arrays) > len(names) or set(named) != set(names[len(arrays) :]):
            raise ArgumentError(
                f"{self.name} takes {len(names)} arrays ({', '.join(names)}), "
                f"but got {len(arrays) + len(named)}."
            )
        arrays += tuple(named[name] for name in names[len(arrays) :])
        shapes = tuple(tuple(np.shape(array)) for array in arrays)
        if shapes not in self._by_shapes:
            self._by_shapes[shapes] = self.specialize(**self._infer(params, shapes))
        self._by_shapes[shapes](*arrays)

    def _infer(
        self, params: Sequence[ast.arg], shapes: Sequence[tuple[int, ...]]
    ) -> dict[str, int]:
        """Solve for sizes one at a time, from axes that are linear in a single unknown."""

        def extents(known: Mapping[str, int]) -> list[Index]:
            parser = ExpressionParser(
                self._source, self._scope(dict.fromkeys(self.sizes, 1) | dict(known))
            )
            found = []
            for param, shape in zip(params, shapes, strict=True):
                assert isinstance(param.annotation, ast.Subscript)
                inside = param.annotation.slice
                axes = parser.indices(inside.elts if isinstance(inside, ast.Tuple) else [inside])
                if len(axes) != len(shape):
                    raise ArgumentError(
                        f"Argument {param.arg} of {self.name} needs {len(axes)} axes, not {len(shape)}."
                    )
                found += axes
            return found

        actual = [size for shape in shapes for size in shape]
        known: dict[str, int] = {}
        while unknown := [name for name in self.sizes if name not in known]:
            base = extents(known)
            moved = {name: extents({**known, name: 5041}) for name in unknown}
            for axis, size in enumerate(actual):
                slopes = {n: (moved[n][axis] - base[axis]).constant for n in unknown}
                involved = [name for name, slope in slopes.items() if slope]
                if len(involved) == 1 and slopes[involved[0]] % 5040 == 0:
                    step = slopes[involved[0]] // 5040
                    known[involved[0]] = max(1 + (size - base[axis].constant) // step, 0)
                    break
            else:
                raise ArgumentError(
                    f"The arrays do not tell {', '.join(unknown)}; call {self.name}.specialize first."
                )
        return known
