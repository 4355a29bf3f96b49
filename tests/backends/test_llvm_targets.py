"""Code for each vector unit, whatever this machine has."""

import re

import pytest

import workbench as wb
from tests.proof.examples import matmul, scheduled
from tests.proof.kernels import DTYPES

TILE = """
    split('i', [None, 4]); split('j', [None, 16]); reorder('i_0', 'j_0', 'k', 'i_1', 'j_1');
    unroll('i_1'); vectorize('j_1')
"""
FMA = {
    "avx2": r"vfmadd\d+ps\s.*%ymm",
    "avx512": r"vfmadd\d+ps\s.*%zmm",
    "neon": r"fmla(\sv\d+\.4s|\.4s)",
}


@pytest.mark.parametrize("arch", FMA)
def test_a_register_tile_is_vector_fma_with_no_stores(arch):
    run = wb.build(scheduled(matmul(8, 32, 64), TILE), wb.Target("cpu", arch=arch))
    lines = run.source("asm").splitlines()
    found = [n for n, line in enumerate(lines) if re.search(FMA[arch], line)]
    assert len(found) >= 4 * 16 * 4 // run.target.processor.vector_bytes
    store = r"vmov[au]ps\s+%[yz]mm\d+, .*\(|\bst[rp]\s"
    assert not [line for line in lines[found[0] : found[-1]] if re.search(store, line)]


@pytest.mark.parametrize("arch", ["avx2", "avx512"])
def test_tails_stay_vector_code(arch):
    run = wb.build(scheduled(matmul(7, 29, 64), TILE), wb.Target("cpu", arch=arch))
    assembly = run.source("asm")
    assert re.search(FMA[arch], assembly) and not re.search(r"vfmadd\d+ss", assembly)


@pytest.mark.parametrize("arch", FMA)
def test_masks_gathers_and_casts_compile_without_helpers(arch):
    types = [*dict.fromkeys(DTYPES), "boolean"]
    params = ", ".join(f"A_{name}: {name}[11], B_{name}: {name}[22]" for name in types)
    lines = [f"def f(idx: i32[11], {params}):", "    for i in range(11):"]
    for name, source in zip(types, ["f16", "f16", "i64", *["f64"] * 6], strict=True):
        lines.append(f"        if A_{name}[i] > A_{name}[idx[i]]:")
        lines.append(f"            B_{name}[2 * i] = {name}(A_{source}[i])")
    run = wb.build(scheduled("\n".join(lines), "vectorize('i')"), wb.Target("cpu", arch=arch))
    assert not re.search(r"\b__(trunc|extend|fix|float|gnu)", run.source("asm"))


def test_code_for_another_cpu_is_not_run():
    arch = "avx2" if wb.Target().processor.is_arm else "neon"
    with pytest.raises(wb.Error, match="cannot run"):
        wb.build(wb.parse(matmul(2, 2, 2)), wb.Target("cpu", arch=arch)).measure()
