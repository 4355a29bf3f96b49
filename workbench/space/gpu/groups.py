"""Groups of intrinsics that together multiply matrices: the tensor cores', or the user's own."""

from __future__ import annotations

from typing import Any, NamedTuple

from workbench.analysis import tensor_cores as wmma
from workbench.analysis.intrinsics import INTRINSICS, Intrinsic
from workbench.analysis.tensor_cores import TF32_SIZE, TILE, TYPE_PAIRS
from workbench.errors import ArgumentError
from workbench.ir.dtypes import DType, f32, find_dtype
from workbench.ir.expr import Load, call, cast, const, loads
from workbench.lower.gpu.limits import capability
from workbench.space.gpu.matrices import MatrixProduct

#: Below this size along some axis, a tile would be nearly all padding.
MIN_EXTENT = 4
_STORE_SCOPES = ("shared", "shared.dyn", "global")


class IntrinsicGroup(NamedTuple):
    """The five intrinsics of one kind of tensor-core product, and what they are for."""

    #: All but `compute` may be "", for a nest that is known by its shape alone.
    init: str
    load_a: str
    load_b: str
    compute: str
    store: str
    in_dtype: DType
    out_dtype: DType
    trans_b: bool
    store_scope: str
    #: The rows, columns and depth of one product.
    size: tuple[int, int, int] = (TILE, TILE, TILE)

    @property
    def is_built_in(self) -> bool:
        return INTRINSICS[self.compute].is_built_in

    def __str__(self) -> str:
        operand = "tf32" if self.in_dtype is f32 else self.in_dtype
        kind = f"{operand} to {self.out_dtype}" if self.is_built_in else self.compute
        return f"{kind}, B {'transposed' if self.trans_b else 'plain'}, {self.store_scope} store"

    def matches(self, product: MatrixProduct, arch: str) -> bool:
        """Whether it computes the product. Staging can give B either layout."""
        block = product.block
        assert block.accumulation is not None
        op, term = block.accumulation
        first, second = dict.fromkeys(loads(term))
        return (
            (op, block.init) == ("add", const(0, self.out_dtype))
            and first.dtype is second.dtype is self.in_dtype
            and term == call("mul", cast(first, self.out_dtype), cast(second, self.out_dtype))
            and min(map(product.size, "mnk")) >= MIN_EXTENT
            and capability(arch) >= wmma.least_capability(self.in_dtype) * self.is_built_in
        )


def _checked_scope(store_scope: str) -> str:
    if store_scope not in _STORE_SCOPES:
        raise ArgumentError(f'store_scope must be "shared" or "global", not {store_scope!r}.')
    return store_scope


def wmma_group(
    in_dtype: Any, out_dtype: Any, trans_b: bool = False, store_scope: str = "shared"
) -> IntrinsicGroup:
    """The intrinsics that multiply tiles of `in_dtype` into totals of `out_dtype`.

    The pairs are f16 and f16, f16 and f32, bf16 and f32, i8 and i32, and "tf32" and f32, which
    rounds f32 operands to 11 significant bits. With `trans_b`, tiles of B have their reduction axis
    last. Totals are stored to "shared" memory, where an epilogue can work on them, or straight to
    "global" memory.
    """
    is_tf32 = isinstance(in_dtype, str) and in_dtype == "tf32"
    operand, total = f32 if is_tf32 else find_dtype(in_dtype), find_dtype(out_dtype)
    pairs = [(f32, f32)] if is_tf32 else TYPE_PAIRS
    if operand is None or total is None or (operand, total) not in pairs:
        known = ", ".join(f"{first} to {second}" for first, second in TYPE_PAIRS)
        raise ArgumentError(
            f"Tensor cores cannot multiply {in_dtype} to {out_dtype}. "
            f'They do: {known}, "tf32" to f32.'
        )
    trans_b, size = bool(trans_b), TF32_SIZE if is_tf32 else (TILE, TILE, TILE)
    return IntrinsicGroup(
        wmma.fill_name(total, size),
        wmma.load_name(operand, "a", False, "shared", size),
        wmma.load_name(operand, "b", trans_b, "shared", size),
        wmma.multiply_name(operand, total, trans_b, size),
        wmma.store_name(total, _checked_scope(store_scope), size),
        operand,
        total,
        trans_b,
        store_scope,
        size,
    )


def _known(name: str) -> Intrinsic:
    if not isinstance(name, str) or name not in INTRINSICS:
        raise ArgumentError(f"There is no intrinsic called {name!r}. Declare it with wb.intrinsic.")
    return INTRINSICS[name]


def _factors(compute: Intrinsic) -> tuple[Load, Load, Load, bool]:
    """The elements of C, A and B in a description of a product, and whether B is transposed."""
    (block,) = compute.description.blocks
    op, term = block.accumulation or ("", block.value)
    total, found = block.target, loads(term)
    if op == "add" and len(found) == 2 and all(len(x.indices) == 2 for x in (total, *found)):
        is_product = term == call("mul", *(cast(each, total.dtype) for each in found))
        for left, right in (found, found[::-1]) if is_product else ():
            (i, j), (row, k) = total.indices, left.indices
            is_plain = row == i and k.as_var and k not in (i, j) and left.dtype is right.dtype
            if is_plain and right.indices in ((k, j), (j, k)) and left.buffer != right.buffer:
                return total, left, right, right.indices == (j, k)
    raise ArgumentError(
        f"{compute.name} must describe C[i, j] += A[i, k] * B[k, j], or the same with B[j, k], "
        "where A and B have one type, and are cast to that of C."
    )


def intrinsic_group(
    compute: str,
    *,
    init: str = "",
    load_a: str = "",
    load_b: str = "",
    store: str = "",
    store_scope: str | None = None,
) -> IntrinsicGroup:
    """A group for `TensorCoreRule`, from the names of intrinsics.

    `compute` adds a product of two tiles to a third, and gives the group its sizes and types. The
    others set a total to zero, load each operand, and store a total; they are needed only for their
    code. `store_scope` is that of the result of `store`, or else "shared".
    """
    total, left, right, trans_b = _factors(_known(compute))
    for name, tile in ((init, total), (load_a, left), (load_b, right), (store, total)):
        made = _known(name).output if name else tile.buffer
        if (made.shape, made.dtype) != (tile.buffer.shape, tile.dtype):
            raise ArgumentError(
                f"{name} makes a tile of {made.dtype}{list(made.shape)}, and {compute} has one of "
                f"{tile.dtype}{list(tile.buffer.shape)} there."
            )
    stored = dict(_known(store).scopes).get(_known(store).output.name) if store else None
    scope = _checked_scope(store_scope or stored or "shared")
    (m, n), k = total.buffer.shape, left.buffer.shape[1]
    return IntrinsicGroup(
        init, load_a, load_b, compute, store, left.dtype, total.dtype, trans_b, scope, (m, n, k)
    )


ALL_GROUPS = tuple(
    wmma_group(*pair, trans_b, scope)
    for pair in TYPE_PAIRS
    for trans_b in (False, True)
    for scope in ("shared", "global")
)
