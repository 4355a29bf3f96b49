"""Tensor-core groups beyond f16 and i8: bf16, tf32, and those made of the user's intrinsics."""

import numpy as np
import pytest

import workbench as wb
from tests.gpu.examples import matmul
from tests.support import kernel
from workbench.runtime.arguments import example_arrays

SM_80 = wb.Target("cuda", arch="sm_80")
SCOPES = {"A": "wmma.matrix_a", "B": "wmma.matrix_b", "C": "wmma.accumulator"}


def scheduled(plain, *groups):
    return wb.default_schedule(plain, SM_80, rules=[wb.TensorCoreRule(groups)])


def error(sch, target):
    a, b, c = example_arrays(sch.original.kernels[0])
    wb.build(sch, target)(a, b, c)
    return np.abs(c - a.astype(np.float64) @ b.astype(np.float64)).max()


def product(name, m, n, k, operand="f32", total="f32", trans_b=False, **options):
    shape, element = (f"{n}, {k}", "j, k") if trans_b else (f"{k}, {n}", "k, j")
    text = f"""
    def d(A: {operand}[{m}, {k}], B: {operand}[{shape}], C: {total}[{m}, {n}]):
        for i, j, k in grid({m}, {n}, {k}):
            C[i, j] += {total}(A[i, k]) * {total}(B[{element}])
    """
    return wb.intrinsic(name, kernel(text), **options)


def test_bf16_gets_tensor_cores_from_sm_80_on(nvrtc, request):
    plain = kernel(matmul(37, 21, 40, "bf16", "f32"))
    sch = wb.default_schedule(plain, SM_80)
    assert "m16n16k16.f32.bf16.bf16.f32" in wb.build(sch, SM_80).source("ptx")
    older = wb.Target("emulator", arch="sm_75")
    assert "wmma" not in wb.default_schedule(plain, older).mod.script()
    with pytest.raises(wb.BuildError, match="take bf16 only from sm_80 on"):
        wb.build(sch, older)
    request.getfixturevalue("fake_gpu")
    assert error(sch, "emulator") < 1e-5 and error(sch, "cuda") < 1e-5


def test_bf16_gets_warp_groups_on_sm_90(nvrtc):
    target = wb.Target("emulator", arch="sm_90")
    plain, rule = kernel(matmul(256, 256, 256, "bf16", "f32")), wb.TensorCoreRule()
    sketch = next(x for x in rule(plain, target) if x.name.startswith("warp groups (bf16"))
    sch = wb.Schedule(plain)
    sketch.apply(sch, sketch.default())
    assert "k16.f32.bf16.bf16" in wb.build(sch, target).source("ptx")
    assert error(sch, target) < 1e-4


@pytest.mark.parametrize(("trans_b", "scope"), [(False, "shared"), (True, "global")])
def test_tf32_comes_only_on_request(trans_b, scope, nvrtc, request):
    plain = kernel(matmul(37, 21, 40))
    assert "wmma" not in wb.default_schedule(plain, SM_80).mod.script()
    sch = scheduled(plain, wb.wmma_group("tf32", "f32", trans_b, scope))
    ptx = wb.build(sch, SM_80).source("ptx")
    assert "m16n16k8.f32.tf32.tf32.f32" in ptx and "cvt.rna.tf32.f32" in ptx
    a, b, c = example_arrays(plain)
    wb.build(sch, "emulator")(a, b, c)
    # These inputs are in the range where f16 keeps the same 11 bits.
    np.testing.assert_allclose(c, wb.f64(wb.f16(a)) @ wb.f64(wb.f16(b)), atol=2e-5)
    request.getfixturevalue("fake_gpu")
    assert error(sch, "cuda") < 5e-3
    with pytest.raises(wb.ArgumentError, match='"tf32" to f32'):
        wb.wmma_group("f32", "f32")


@pytest.mark.usefixtures("own_intrinsics")
@pytest.mark.parametrize(
    ("size", "types", "trans_b"),
    [((8, 8, 4), ("f64", "f64"), True), ((4, 32, 2), ("bf16", "f32"), False)],
)
def test_an_accelerator_that_does_not_exist(size, types, trans_b):
    group = wb.intrinsic_group(product("imagined", *size, *types, trans_b))
    assert (group.size, group.trans_b) == (size, trans_b)
    sch = scheduled(kernel(matmul(16, 64, 12, *types)), group)
    assert error(sch, "emulator") < 1e-5
    assert wb.build(sch, "emulator").counts()["tile_products"] >= 16 * 64 * 12 / np.prod(size)
    with pytest.raises(wb.BuildError, match="no tensor core does what imagined does"):
        wb.build(sch, SM_80)


@pytest.mark.usefixtures("own_intrinsics")
def test_a_search_keeps_to_the_groups_that_it_is_given(tmp_path):
    groups = [wb.intrinsic_group(product("imagined", 8, 8, 8)), wb.wmma_group("tf32", "f32")]
    options = {"max_trials": 6, "database": tmp_path / "tuning.db", "progress": False}
    rules = [wb.TensorCoreRule(groups)]
    result = wb.tune(kernel(matmul(16, 16, 16)), "emulator", rules=rules, **options)
    assert "imagined" in result.schedule.mod.script() or "tf32" in result.schedule.mod.script()
    assert result.tasks[0].trials == 6 and not any(result.tasks[0].failures.values())


@pytest.mark.usefixtures("own_intrinsics")
@pytest.mark.filterwarnings("ignore:The CUDA code")
def test_a_group_brings_its_own_cuda(nvrtc):
    copy = "def d(A: f16[16, 16], C: f16[16, 16]):\n for i, j in grid(16, 16):\n  C[i, j] = A[i, j]"
    registers = ", ".join(f"%{n}" for n in range(8))
    outputs = ", ".join(f'"=r"(C.r[{n}])' for n in range(8))
    code = (
        f'asm volatile("wmma.load.a.sync.aligned.row.m16n16k16.f16 {{{registers}}}, [%8], %9;"'
        f' : {outputs} : "l"(A), "r"(A_stride) : "memory");'
    )
    load = wb.intrinsic("mine", kernel(copy), cuda=code, scopes={"C": SCOPES["A"]})
    group = wb.intrinsic_group("wmma_sync_16x16x16_f16f16f32", load_a=load)
    sch = scheduled(kernel(matmul(32, 32, 32, "f16", "f32")), group)
    assert "wb_intrinsic_mine(&A_shared" in wb.build(sch, SM_80).source("cuda")
    assert error(sch, "emulator") < 1e-5
    with pytest.raises(wb.ArgumentError, match=r"makes a tile of f16\[16, 16\]"):
        wb.intrinsic_group("wmma_sync_16x16x16_s8s8s32", load_a=load)
    with pytest.raises(wb.ArgumentError, match="must describe"):
        wb.intrinsic_group(load)
