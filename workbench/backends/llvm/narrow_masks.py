"""Loads and stores of 8-bit and 16-bit elements under a mask, which x86 lacks before AVX-512.

LLVM would test and branch for each of up to 32 lanes, and a mask from data defeats the predictor.
"""

from __future__ import annotations

from workbench.backends.llvm.builder import Builder, LlvmValue, constant, scalar_type
from workbench.ir.dtypes import DType, i64
from workbench.target import Processor

#: The smallest stretch of memory that can be unreadable.
PAGE_BYTES = 4096


def lacks_masks(processor: Processor, dtype: DType) -> bool:
    return dtype.bytes < 4 and not processor.is_arm and "avx512f" not in processor.features


def load(code: Builder, pointer: str, mask: LlvmValue, zeros: LlvmValue) -> LlvmValue:
    """The active lanes, and zeros in the others.

    A vector that shares its one page with an active lane is read whole, since that cannot fault.
    The load is volatile so that LLVM concludes nothing from its passing the end of an array.
    """
    mask, spare, size = code.frozen(mask), _spare(code, zeros), zeros.width * zeros.dtype.bytes
    source = code.let(f"select {code.any_lane(mask)}, ptr {pointer}, ptr {spare}")
    address = LlvmValue(code.let(f"ptrtoint ptr {source} to i64"), i64)
    offset = code.with_constant("and", address, PAGE_BYTES - 1)
    before, across, join = code.block, code.fresh("across"), code.fresh("join")
    code.branch(code.with_constant("icmp ugt", offset, PAGE_BYTES - size), across, join)
    code.start(across)
    _copy_lanes(code, pointer, spare, mask, zeros.dtype)
    copied = code.block
    code.jump(join)
    code.start(join)
    source = code.let(f"phi ptr [{source}, %{before}], [{spare}, %{copied}]")
    whole = code.let(f"load volatile {zeros.type}, ptr {source}, align {zeros.dtype.bytes}")
    return code.select(mask, zeros._replace(name=whole), zeros)


def store(code: Builder, pointer: str, mask: LlvmValue, value: LlvmValue) -> None:
    """Only the active lanes are written, since another thread may own the rest."""
    spare = _spare(code, value)
    code.do(f"store {value}, ptr {spare}")
    _copy_lanes(code, spare, pointer, code.frozen(mask), value.dtype)


def _spare(code: Builder, like: LlvmValue) -> str:
    name = code.fresh("%spare")
    code.allocas.append(f"  {name} = alloca {like.type}")
    return name


def _copy_lanes(code: Builder, source: str, target: str, mask: LlvmValue, dtype: DType) -> None:
    """A loop over the bits of the mask that are set."""
    element = scalar_type(dtype)

    def copy_lowest(bits: LlvmValue) -> LlvmValue:
        lane = code.lowest_bit(bits)
        here, there = (
            code.let(f"getelementptr {element}, ptr {base}, {lane}") for base in (source, target)
        )
        code.do(f"store {element} {code.let(f'load {element}, ptr {here}')}, ptr {there}")
        return code.binary("and", bits, code.with_constant("sub", bits, 1))

    some, done = code.fresh("some"), code.fresh("copied")
    code.branch(code.any_lane(mask), some, done)
    code.start(some)
    code.repeat(code.lane_bits(mask), constant(0, i64), copy_lowest)
    code.jump(done)
    code.start(done)
