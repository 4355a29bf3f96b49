"""Each requirement, on schedules that meet it and on ones that only look as if they did."""

import pytest

import workbench as wb
from tests.support import kernel
from workbench.ir.program import as_kernel
from workbench.ui.course import require

KERNELS = {
    "product": """
def product(A: f32[16, 16], B: f32[16, 16], C: f32[16, 16]):
    for i, j in grid(16, 16):
        C[i, j] = 0.0
        for k in range(16):
            C[i, j] += A[i, k] * B[k, j]
""",
    "blur": """
def blur(X: f32[17, 16], Y: f32[16, 16]):
    T: f32[17, 16]
    for v, u in grid(17, 16):
        T[v, u] = X[v, u] * 2.0
    for y, x in grid(16, 16):
        Y[y, x] = T[y, x] + T[y + 1, x]
""",
    "sweep": """
def sweep(A: f32[17, 18]):
    for i, j in grid(16, 16):
        A[i + 1, j + 1] = A[i + 1, j] + A[i, j + 2]
""",
}
ROWS = "_, i = s.split('i', [None, 4]); d = s.skew(i, 'j', factor=%d); s.reorder(d, i)"
INIT = "s.decompose_reduction('C', 'i'); s.vectorize('j_init')"


@pytest.mark.parametrize(
    ("name", "requirement", "steps", "is_met"),
    [
        ("product", require.parallel("i"), "s.parallel('i')", True),
        ("product", require.parallel("i"), "s.parallel('j')", False),
        ("product", require.parallel("j"), "f = s.fuse('i', 'j'); s.parallel(f)", True),
        ("product", require.parallel(), "a, _ = s.split('i', [1, None]); s.parallel(a)", False),
        ("product", require.no_threads(), "s.vectorize('j')", True),
        ("product", require.no_threads(), "s.parallel('j')", False),
        ("product", require.vectorized("j", at_least=16), "s.vectorize('j')", True),
        ("product", require.vectorized("j", at_least=17), "s.vectorize('j')", False),
        ("product", require.vectorized("j"), INIT, False),
        ("product", require.innermost("j"), "s.reorder('k', 'j')", True),
        (
            "product",
            require.innermost("j"),
            "_, b = s.split('j', [None, 1]); s.reorder('k', b)",
            False,
        ),
        ("product", require.contiguous(), "s.reorder('k', 'j')", True),
        ("product", require.contiguous(), "s.vectorize('j')", True),
        ("product", require.contiguous("A"), "", True),
        ("product", require.contiguous("B"), "", False),
        ("product", require.tiled("i", "j"), "s.tile(['i', 'j'], [4, 4])", True),
        ("product", require.tiled("i", "j"), "s.split('i', [4, 4]); s.split('j', [4, 4])", False),
        ("product", require.tiled("i", "j"), "s.tile(['i', 'j'], [16, 16])", False),
        ("product", require.tensorized(), "s.vectorize('j')", False),
        ("product", require.temporaries_within(0), "", True),
        ("product", require.that("Two nests.", lambda k: len(k.body) == 2), INIT, True),
        ("blur", require.fused("T"), "", False),
        ("blur", require.fused("T"), "s.compute_inline('T')", True),
        ("blur", require.fused("T"), "s.compute_at('T', 'y')", True),
        ("blur", require.fused("T"), "a, _ = s.split('y', [1, 16]); s.compute_at('T', a)", False),
        ("blur", require.fused("T"), "s.cache_read('Y', 'T'); s.compute_inline('T')", False),
        ("blur", require.vectorized(block="T"), "s.vectorize('x')", False),
        ("blur", require.temporaries_within(2 * 16 * 4), "s.compute_at('T', 'y')", True),
        ("blur", require.temporaries_within(2 * 16 * 4 - 1), "s.compute_at('T', 'y')", False),
        ("sweep", require.independent("i"), ROWS % 2, True),
        ("sweep", require.independent("i"), ROWS % 1, False),
        ("sweep", require.tiled("i", "j"), "s.skew('i', 'j'); s.split('i', [4, 4])", False),
    ],
)
def test_a_requirement_is_judged_on_the_loops(name, requirement, steps, is_met):
    plain = kernel(KERNELS[name])
    sch = wb.Schedule(plain)
    wb.Trace.from_python(steps).apply_to_schedule(sch)
    requirement.check_names(plain)
    assert requirement.holds(as_kernel(sch), plain) == is_met
