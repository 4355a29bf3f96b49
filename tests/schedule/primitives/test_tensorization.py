from dataclasses import replace

import numpy as np
import pytest

import workbench as wb
from tests.schedule.primitives.kernels import DENSE, refused, schedule
from tests.support import check
from workbench.analysis.intrinsics import match_intrinsic
from workbench.backends.llvm.emit import emit_module
from workbench.backends.llvm.jit import compile_assembly
from workbench.lower.pipeline import lower


def product(first="u8", shape="32, 8", element="j, k"):
    return f"""
    def product(A: {first}[3, 8], B: i8[{shape}], C: i32[3, 32]):
        for i, j in grid(3, 32):
            C[i, j] = 0
            for k in range(8):
                C[i, j] += i32(B[{element}]) * i32(A[i, k])
    """


def tiled(text, lanes=16):
    sch = schedule(text)
    sch.split("i", [None, 2])
    sch.tile(["j", "k"], [lanes, 4])
    return sch


@pytest.mark.parametrize(
    ("first", "layout", "lanes"),
    [("u8", "rows", 16), ("u8", "packed", 16), ("u8", "columns", 8), ("i8", "packed", 4)],
)
def test_dot_products_are_exact_at_the_extremes(first, layout, lanes):
    text = product(first, "8, 32", "k, j") if layout == "columns" else product(first)
    sch = tiled(text, lanes)
    if layout == "packed":
        sch.transform_layout("C", "B", lambda j, k: (k // 4, j, k % 4))
    sch.tensorize("j_1", f"dot_{lanes}x4_{first}i8i32")
    a, b, c = (np.zeros(x.shape, x.dtype.numpy) for x in sch.mod["product"].params)
    rng = np.random.default_rng(0)
    for array in (a, b):
        limits = np.iinfo(array.dtype)
        array[...] = rng.choice([limits.min, limits.max, limits.max, 77], array.shape)
    check(sch, text, arrays=[a, b, c])


@pytest.mark.parametrize("element", ["j, k", "k, j"])
def test_pairs_of_shorts_wrap_as_plain_arithmetic_does(element):
    text = product("i16", "32, 8" if element == "j, k" else "8, 32", element).replace("i8", "i16")
    sch = schedule(text)
    sch.tile(["j", "k"], [8, 2])
    sch.tensorize("j_1", "dot_8x2_i16i16i32")
    arrays = [np.full(x.shape, -32768, x.dtype.numpy) for x in sch.mod["product"].params]
    arrays[0][1:, ::3] = 32767
    check(sch, text, arrays=arrays)
    assert "vpmaddwd" in wb.build(sch, wb.Target("cpu", arch="avx2")).source("asm")


def test_a_reduction_of_one_tile_keeps_its_init():
    text = product().replace("range(8)", "range(4)")
    sch = schedule(text)
    sch.tensorize(sch.split("j", [None, 16])[1], "dot_16x4_vnni")
    check(sch, text)


@pytest.mark.parametrize(
    ("arch", "instruction"),
    [("avx512vnni", "vpdpbusd"), ("avx512", "vpmaddwd"), ("avx2", "vpmaddwd")]
    + [("neondot", "sdot"), ("neon", "saddlp")],
)
def test_each_processor_gets_its_instruction(arch, instruction):
    sch = tiled(product())
    sch.tensorize("j_1", "dot_16x4_u8i8i32")
    assert instruction in wb.build(sch, wb.Target("cpu", arch=arch)).source("asm")


@pytest.mark.parametrize(
    ("arch", "feature", "instruction"),
    [("avx2", "avxvnni", "{vex}\tvpdpbusd"), ("neondot", "i8mm", "usdot")],
)
def test_optional_features_are_used(arch, feature, instruction, monkeypatch):
    sch, target = tiled(product()), wb.Target("cpu", arch=arch)
    sch.tensorize("j_1", "dot_16x4_u8i8i32")
    processor = replace(target.processor, features=target.processor.features | {feature})
    monkeypatch.setattr(wb.Target, "processor", processor)
    text = emit_module(lower(sch.mod["product"], target), processor)
    assert instruction in compile_assembly(text, processor)


def test_a_unit_serves_as_a_block():
    sch = tiled(product())
    unit = sch.blockize("j_1")
    assert sch.get_block("C_o") == unit
    loops = sch.get_loops(unit)
    assert [each.name for each in loops] == ["i_0", "i_1", "j_0", "k_0"]
    sch.decompose_reduction(unit, loops[-1])
    sch.tensorize(unit, "dot_16x4_vnni")
    sch.parallel(loops[0])
    check(sch, product())
    operand = match_intrinsic(sch.get(unit), "dot_16x4_vnni").operands["A"]
    assert (operand.buffer.name, operand.axes) == ("A", (1,))


def test_blockize_consecutive_blocks():
    sch = schedule(DENSE)
    unit = sch.blockize(["C", "Y"])
    assert [each.name for each in sch.get_child_blocks(unit)] == ["C", "Y"]
    refused(sch, "several blocks", "compute_inline", unit)
    refused(sch, "already the unit", "blockize", unit)
    check(sch, DENSE)


def test_refusals():
    name = "dot_16x4_u8i8i32"
    sch = tiled(product())
    refused(sch, "no intrinsic called", "tensorize", "j_1", "dot")
    refused(sch, "the nest is 2 × 16 × 4", "tensorize", "k_0", name)
    refused(tiled(product("i8")), "A is i8|B is i8", "tensorize", "j_1", name)
    refused(tiled(product(element="j, k // 2")), "dense tile", "tensorize", "j_1", name)
    refused(tiled(product().replace(") * i", ") + i")), "it computes", "tensorize", "j_1", name)
    refused(tiled(product().replace("range(8)", "range(7)")), "a guard", "tensorize", "j_1", name)
    sch.tensorize("j_1", name)
    refused(sch, "is tensorized", "split", "k_1", [2, 2])
    refused(sch, "is tensorized", "reorder", "k_1", "k_0")
    refused(sch, "same lanes", "vectorize", "j_0")
