"""Making the shapes of operands agree, and reading the numbers that make up a shape."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import reduce
from typing import Any

import numpy as np

from workbench.builder import tensors
from workbench.builder.lengths import Length, Shape, apply, plain, room, shape_text
from workbench.builder.tensors import Tensor
from workbench.errors import ArgumentError
from workbench.frontend.arrays.assumptions import is_of_sizes
from workbench.frontend.arrays.storage import StorageParser
from workbench.frontend.arrays.values import Array, Selection, computed
from workbench.frontend.captures import items_of
from workbench.frontend.libraries import PYTHON_TYPES, Imported
from workbench.ir import scalars
from workbench.ir.dtypes import ALL, BY_NAME, DType, find_dtype, i64, promote
from workbench.ir.expr import Const, call, const, index_value, loads
from workbench.ir.index import Index
from workbench.ir.scalars import Scalar, TypingError


def number_of(length: Length) -> Scalar:
    return Scalar(index_value(Index.of(length)), True)


def with_shape(x: Array, shape: Sequence[Length]) -> Array:
    """`x` with its lengths spelled otherwise."""
    if x.shape == tuple(shape):
        return x
    return x.view(replace(x.tensor, shape=tuple(shape), walk=None))


class ShapeParser(StorageParser):
    def shown(self, shape: Shape) -> str:
        here = map(self.assumed.here, shape)
        return shape_text(x if n is None else n for x, n in zip(shape, here, strict=True))

    def agreed(self, first: Length, second: Length) -> Length | None:
        """One length for two that must be equal, or None if they are not."""
        gap = Index.of(first) - second
        if is_of_sizes(index_value(gap)):
            is_equal = self.assumed.equate(first, second)
        elif not (is_equal := self.always(gap) and self.always(-gap)) and not gap.is_affine:
            self.assumed.guess(Index.of(room(first, self.facts)) - room(second, self.facts))
            # Only a run can tell. The check is part of the length, so that no step drops it.
            zero = call("checked", index_value(gap), const(1, i64))
            count = Scalar(call("add", index_value(Index.of(first)), zero), True)
            kept = self.keep("equal_length", self.place, count, self.before).expr.as_index()
            return apply("min", kept, room(first, self.facts))
        return (second if isinstance(second, int) else first) if is_equal else None

    def is_one(self, length: Length) -> bool:
        return self.assumed.here(length) == 1 and self.assumed.equate(length, 1)

    def aligned(self, arrays: Sequence[Array]) -> list[Array]:
        """Arrays that broadcast together by the spelling of their lengths alone."""
        shapes = [list(x.shape) for x in arrays]
        for axis in range(-max(map(len, shapes)), 0):
            sharing = [shape for shape in shapes if len(shape) >= -axis and shape[axis] != 1]
            if len({self.assumed.here(shape[axis]) for shape in sharing}) > 1:
                for shape in sharing:
                    shape[axis] = 1 if self.is_one(shape[axis]) else shape[axis]
                sharing = [shape for shape in sharing if shape[axis] != 1]
            lengths = list(dict.fromkeys(shape[axis] for shape in sharing))
            common = lengths[0] if lengths else None
            for length in lengths[1:]:
                if common is None or (common := self.agreed(common, length)) is None:
                    listed = " and ".join(self.shown(x.shape) for x in arrays if x.rank)
                    raise ArgumentError(f"the shapes {listed} do not broadcast together")
            for shape in sharing:
                assert common is not None
                shape[axis] = common
        return [*map(with_shape, arrays, shapes)]

    def broadcast(self, arrays: Sequence[Array]) -> list[Array]:
        """The arrays at their common shape. One that is stretched is computed only once."""
        arrays = self.aligned(arrays)
        shape = tensors.broadcast_shape(*(x.shape for x in arrays))
        axes = sum(length != 1 for length in shape)
        once = (self.cheap(x) if 0 < sum(n != 1 for n in x.shape) < axes else x for x in arrays)
        return [x.view(tensors.broadcast(x.tensor, shape)) for x in once]

    def mapped(self, function: Callable[..., Scalar], *operands: Any) -> Any:
        """A function of numbers, applied to the elements of arrays."""
        if all(isinstance(each, Scalar) for each in operands):
            return function(*operands)
        if first := next((each for each in operands if isinstance(each, Selection)), None):
            parts = [self.beside(each, first) for each in operands]
            return replace(first, values=self.mapped(function, *parts))
        if any(isinstance(each, Array) and each.rank for each in operands):
            operands = tuple(map(self.once, operands))
        arrays = self.broadcast([*map(self.as_array, operands)])
        made = tensors.elementwise(function, *(x.tensor for x in arrays))
        scalars.limited(
            Scalar(self.sample(result := computed(replace(made, number=None), *arrays)))
        )
        return result if made.rank else made.scalar()

    def beside(self, value: Any, selection: Selection) -> Any:
        """What goes with a selection's values: another by the same mask, or a part of a row."""
        mask = selection.mask
        if (
            isinstance(value, Scalar | Array)
            and self.as_array(value).rank <= mask.rank - selection.axes
        ):
            return value
        is_same = isinstance(value, Selection) and value.mask.rank == mask.rank
        if not is_same or (self.sample(value.mask) != self.sample(mask) and self.is_settled):
            raise TypingError(
                "a selection by a mask goes only with numbers, and with selections by the same "
                "mask; keep the whole shape with np.where"
            )
        return value.values

    def fitting(self, value: Any, target: Array) -> tuple[Array, Tensor]:
        """A target, and a value at its shape."""
        x = self.as_array(value)
        problem = f"cannot store the shape {self.shown(x.shape)} in {self.shown(target.shape)}"
        while x.rank > target.rank and self.is_one(x.shape[0]):
            x = x.view(x.tensor[0])
        try:
            both = self.broadcast([Array(tensors.full(target.shape, 0, x.dtype)), x])
        except ArgumentError:
            raise ArgumentError(problem) from None
        pairs = zip(both[0].shape, target.shape, strict=False)
        if both[0].rank > target.rank or any(
            self.assumed.here(b) == 1 != self.assumed.here(a) for a, b in pairs
        ):
            raise ArgumentError(problem)
        return with_shape(target, both[0].shape), both[1].tensor

    def literal(self, items: tuple[Any, ...]) -> Array:
        """An array of some numbers, or of some arrays of one shape."""
        rows = self.same_shape([*map(self.as_array, items)])
        dtype = reduce(promote, (row.dtype for row in rows))
        made = self.allocated(self.name_for(None, "items"), (len(rows), *rows[0].shape), dtype)
        for n, row in enumerate(rows):
            self.write(made.view(made.tensor[n]), row.tensor)
        return replace(made, owner=None)

    def same_shape(self, arrays: Sequence[Array], but: int | None = None) -> list[Array]:
        """Arrays whose lengths must agree, but perhaps for those of one axis."""
        listed = " and ".join(self.shown(x.shape) for x in arrays)
        shape: list[Any] = list(arrays[0].shape)
        for x in arrays[1:]:
            pairs = enumerate(zip(shape, x.shape, strict=False))
            shape = [a if n == but else self.agreed(a, b) for n, (a, b) in pairs]
            if x.rank != arrays[0].rank or None in shape:
                raise ArgumentError(f"the shapes {listed} do not fit together")
        return [
            with_shape(x, [x.shape[n] if n == but else each for n, each in enumerate(shape)])
            for x in arrays
        ]

    def scalar(self, value: Any) -> Scalar:
        if isinstance(value, Scalar):
            return value
        x = self.as_array(value)
        if not all(map(self.is_one, x.shape)):
            raise TypingError(
                f"one number is needed here, not an array of shape {self.shown(x.shape)}; "
                "pick an element, or reduce it, as with .any() or .sum()"
            )
        return x.tensor[(0,) * x.rank].scalar()

    def position(self, value: Any) -> Index:
        number = self.scalar(value)
        if not number.dtype.is_integer:
            raise TypingError(
                f"an integer is needed here, not {number.dtype}; use // to divide, or int(x)"
            )
        return number.expr.as_index()

    def whole(self, value: Any, what: str) -> int:
        """An integer that the loops cannot be written without."""
        index = self.position(value)
        if not is_of_sizes(index_value(index)):
            raise TypingError(f"{what} must be a constant, or an integer argument")
        return self.assumed.fixed(index, what).constant

    def flag(self, value: Any, what: str) -> bool:
        found = value if isinstance(value, bool) else scalars.truth(self.scalar(value))
        found = found if isinstance(found, bool) else self.assumed.decided(found)
        if not isinstance(found, bool | Const):
            raise TypingError(f"{what} must be True or False")
        return found if isinstance(found, bool) else bool(found.value)

    def affine(self, index: Index, what: str) -> Index:
        """An index in which no size is multiplied by a loop's variable, or hidden otherwise."""
        for atom in list(index.opaque_atoms()):
            if not loads(atom.expr) and getattr(atom.expr, "op", "") not in ("min", "max"):
                self.assumed.fixed(Index.of(atom), what)
        return self.assumed.solved_in(index)

    def length(self, value: Any) -> Length:
        index = self.affine(self.position(value), "this length")
        if loads(index_value(index)) and room(index, self.facts) == room(Index.of(index.high), ()):
            raise TypingError(
                "this shape depends on the data; make the array as long as it can get, or pass "
                "its length in as an integer"
            )
        if (self.assumed.here(index) or 0) < 0:
            raise ArgumentError(f"a length cannot be {self.assumed.here(index)}")
        return plain(index if self.always(index) else apply("max", index, 0))

    def shape_of(self, value: Any) -> Shape:
        items = items_of(value)
        return tuple(map(self.length, (value,) if items is None else items))

    def axes(self, value: Any, rank: int) -> list[int]:
        """Axes in the order given. None stands for all."""
        if value is None:
            return [*range(rank)]
        found = [
            self.whole(each, "an axis") for each in (value if type(value) is tuple else [value])
        ]
        if outside := [each for each in found if not -rank <= each < rank]:
            raise ArgumentError(f"an array of {rank} axes has no axis {outside[0]}")
        if len({each % rank for each in found}) < len(found):
            raise ArgumentError("an axis is named twice")
        return [each % rank for each in found]

    def dtype_of(self, value: Any, default: DType | None = None) -> DType:
        if value is None and default:
            return default
        if isinstance(value, Imported):
            found = (PYTHON_TYPES if value.library == "builtins" else BY_NAME).get(value.name)
        elif isinstance(value, str):
            found = find_dtype(value) or (find_dtype(np.dtype(value)) if _is_type(value) else None)
        else:
            found = find_dtype(value) if isinstance(value, DType | np.dtype | type) else None
        if found is None:
            raise TypingError(f"this is none of the types {', '.join(x.numpy_name for x in ALL)}")
        return found


def _is_type(name: str) -> bool:
    try:
        return np.dtype(name).fields is None
    except (TypeError, ValueError, SyntaxError):
        return False
