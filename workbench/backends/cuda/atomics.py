"""Updates that other threads may make to the same element at the same time."""

from __future__ import annotations

from workbench.backends.c.expressions import ExpressionPrinter
from workbench.ir.dtypes import DType, f32, f64, i32, i64, u32, u64
from workbench.ir.expr import Buffer, Load, call
from workbench.ir.index import ZERO
from workbench.lower.nodes import Store

_INTEGERS = (i32, u32, i64, u64)
#: By combiner: CUDA's function, and the types that it takes.
_NATIVE = {
    "add": ("atomicAdd", (*_INTEGERS, f32, f64)),
    "min": ("atomicMin", _INTEGERS),
    "max": ("atomicMax", _INTEGERS),
    "bitand": ("atomicAnd", _INTEGERS),
    "bitor": ("atomicOr", _INTEGERS),
    "bitxor": ("atomicXor", _INTEGERS),
}

_RETRYING = """\
void {name}({own}* place, {own} value) {{
  {word}* const word = ({word}*)((unsigned long long)place & ~{mask}ULL);
  union {{ {word} bits; {own} parts[{count}]; }} next;
  {own} *const wb_part = next.parts + (place - ({own}*)word), *const wb_value = &value;
  {word} seen = *(volatile {word}*)word, assumed;
  do {{
    next.bits = assumed = seen;
    {update}
  }} while (next.bits != assumed && (seen = atomicCAS(word, assumed, next.bits)) != assumed);
}}"""


def _retrying(printer: ExpressionPrinter, op: str, dtype: DType) -> str:
    """A function that swaps the word around an element, until no other thread came between."""
    part, value = (Load(Buffer(name, (1,), dtype), (ZERO,)) for name in ("wb_part", "wb_value"))
    for each in (part, value):
        printer.names.fix(each.buffer, each.buffer.name)
    name, size = f"wb_atomic_{op}_{dtype}", max(dtype.bytes, 4)
    text = _RETRYING.format(
        name=name,
        own=printer.storage_type(dtype),
        word=printer.storage_type(u32 if size == 4 else u64),
        mask=size - 1,
        count=size // dtype.bytes,
        update=printer.assignment(part, call(op, part, value)),
    )
    return printer.add_helper(name, text)


def atomic_update(printer: ExpressionPrinter, store: Store) -> str:
    op, dtype = store.combiner, store.buffer.dtype
    place, value = f"&{printer.element(store.target)}", printer.value(store.value)
    function, types = _NATIVE.get(op, ("", ()))
    if dtype not in types:
        return f"{_retrying(printer, op, dtype)}({place}, {printer.as_stored(value, dtype)});"
    # Where the sign makes no difference, CUDA has only the unsigned form for 64 bits.
    own = printer.storage_type(u64 if dtype is i64 and op not in ("min", "max") else dtype)
    return f"{function}(({own}*){place}, ({own})({value}));"
