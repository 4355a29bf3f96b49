"""bf16 and the unsigned types in every back end, against numpy."""

import re
from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
from onnx import TensorProto

import workbench as wb
from tests.backends.test_llvm_operators import ARITHMETIC, BITS, CHOICES, COMPARISONS, corners
from tests.export.programs import call, run_in_c
from tests.gpu.conftest import fake_gpu, nvrtc  # noqa: F401
from tests.models.support import Net
from tests.support import kernel, run_as_python
from workbench import bf16, f16, f32, f64, i8, i64, u16, u32, u64
from workbench.ir.dtypes import ALL, promote
from workbench.runtime.arguments import example_arrays
from workbench.runtime.build import build_kernel
from workbench.runtime.judging import judge_of
from workbench.space.catalog import schedule_by_default

BFLOAT = ml_dtypes.bfloat16


def pairs(first, second):
    return [each.ravel() for each in np.meshgrid(corners(first), corners(second))]


def every_operator():
    """One kernel for all four types, so that each back end compiles once."""
    params, lines, arrays = [], [], []
    for dtype, other in ((bf16, bf16), (u16, u16), (u32, u32), (u64, u64), (u64, i64), (u64, i8)):
        texts = [f"{dtype}({each})" for each in COMPARISONS]
        if dtype is bf16:
            texts += [*ARITHMETIC, *CHOICES, "x / y", "x * 0.1 + y", "sqrt(x)", "bf16(f64(x) / 3)"]
            texts += [
                f"bf16({each}(min(abs(x), 5e4) if x == x else 1))" for each in (u16, u32, u64)
            ]
        elif dtype is other:
            texts += [
                *ARITHMETIC,
                *CHOICES,
                *BITS,
                "x << y",
                "x >> y",
                f"x ^ {dtype.limits[1] - 2}",
            ]
            texts += [f"{dtype}({x}(x))" for x in ALL if not x.is_float]
            texts += [f"{dtype}({x}(x // 2 + x // 4))" for x in (bf16, f32, f64)]
        else:
            texts += ["u64(y < x)", "u64(x > -1)", "u64(y)"]
        x, y = pairs(dtype, other)
        n, size = len(arrays), len(x)
        params += [
            f"X{n}: {dtype}[{size}], Y{n}: {other}[{size}], R{n}: {dtype}[{len(texts)}, {size}]"
        ]
        lines += [f" for i in range({size}):", f"  x{n} = X{n}[i]", f"  y{n} = Y{n}[i]"]
        for row, text in enumerate(texts):
            lines.append(f"  R{n}[{row}, i] = " + re.sub(r"\b([xy])\b", rf"\g<1>{n}", text))
        arrays += [x, y, np.zeros((len(texts), size), dtype.numpy)]
    return f"def f({', '.join(params)}):\n" + "\n".join(lines), arrays


@pytest.fixture(scope="module")
def operators():
    text, arrays = every_operator()
    expected = [each.copy() for each in arrays]
    run_as_python(text, expected)
    return kernel(text), arrays, expected


def bound(plain):
    sch = wb.Schedule(plain)
    for nest in plain.body:
        sch.bind(sch.get_loops(nest.body[-1].name)[0], "threadIdx.x")
    return sch


def assert_equal(actual, expected):
    for got, wanted in zip(actual, expected, strict=True):
        wide = np.float32 if wanted.dtype == BFLOAT else wanted.dtype
        np.testing.assert_array_equal(got.astype(wide), wanted.astype(wide))


@pytest.mark.parametrize("target", ["cpu", "reference", "emulator", "cuda", "C"])
def test_operators_match_numpy(operators, target, request, tmp_path):
    plain, arrays, expected = operators
    actual = [each.copy() for each in arrays]
    if target == "C":
        wb.export(plain, tmp_path)
        flags = ["-Wno-type-limits"]
        actual = run_in_c(tmp_path, ["f.c"], call("f", len(arrays)), arrays, flags)[1]
    else:
        if target == "cuda":
            request.getfixturevalue("fake_gpu")
        is_gpu = wb.Target(target).is_gpu
        wb.build(bound(plain) if is_gpu else plain, target)(*actual)
    assert_equal(actual, expected)


def test_operators_print_and_parse_again(operators):
    assert kernel(operators[0].script()) == operators[0]


def test_nvrtc_compiles_the_operators(operators, nvrtc):  # noqa: F811
    assert "div.u64" in wb.build(bound(operators[0]), wb.Target("cuda", arch="sm_80")).source("ptx")


def test_bf16_rounds_to_the_nearest_even():
    text = "def f(X: f64[N], Y: bf16[N], Z: bf16[N]):\n for i in range(N):\n"
    run = kernel(text.replace("N", "196608") + "  Y[i] = X[i]\n  Z[i] = f32(X[i])")
    low = np.arange(1 << 16, dtype=np.uint32) << 16
    with np.errstate(all="ignore"):
        ties = (low + 0x8000).view(np.float32).astype(np.float64)
        x = np.concatenate([ties, ties * (1 - 2.0**-40), ties * (1 + 2.0**-40)])
        y, z = np.zeros((2, len(x)), BFLOAT)
        run(x, y, z)
        down, up = (each.view(np.float32) for each in (low, low + 0x10000))
        even = np.where(low & 0x10000, up, down)
        is_number = np.tile(np.isfinite(ties), 3)
        np.testing.assert_array_equal(np.isnan(y), ~is_number)
        np.testing.assert_array_equal(
            f32(y)[is_number], np.concatenate([even, down, up])[is_number]
        )
        np.testing.assert_array_equal(f32(z), f32(x.astype(np.float32).astype(BFLOAT)))


def test_types_combine_as_in_numpy():
    for first in ALL:
        for second in ALL:
            total = np.zeros(1, first.numpy) * np.zeros(1, second.numpy)
            assert promote(first, second).numpy == total.dtype
    assert not bf16.holds(f16) and not f16.holds(bf16) and not f64.holds(u64)


def test_scalars_of_the_new_types_pass_again_and_again():
    text = "def f(h: u64, w: bf16, n: u32, H: u64[1], W: bf16[1]):\n"
    run = wb.build(kernel(text + " H[0] = h * 0x9E3779B97F4A7C15 + n\n W[0] = w * 2"))
    hashes, weights = np.zeros(1, np.uint64), np.zeros(1, BFLOAT)
    for h, w in ((3, 0.5), (4, 1.5), (2**64 - 1, BFLOAT(3)), (np.uint64(2**63), -1), (5, 0.25)):
        run(h, w, 2**32 - 1, hashes, weights)
        assert int(hashes[0]) == (int(h) * 0x9E3779B97F4A7C15 + 2**32 - 1) % 2**64
        assert weights[0] == 2 * w
    with pytest.raises(wb.ArgumentError, match="from 0 to 18,446,744,073,709,551,615, not -1"):
        run(-1, 0.5, 0, hashes, weights)
    with pytest.raises(wb.ArgumentError, match="must have dtype bfloat16, not float16"):
        run(1, 0.5, 0, hashes, np.zeros(1, np.float16))


def test_a_python_integer_keeps_a_large_u64():
    text = "def f(X: u64[3], Y: f64[3, 4]):\n for i in range(3):\n  x = int(X[i])\n"
    text += "  Y[i, 0] = x // 3\n  Y[i, 1] = x < -1\n  Y[i, 2] = x % 7 - 9\n  Y[i, 3] = -(x >> 8)"
    values, y = [5, 2**63, 2**64 - 1], np.zeros((3, 4))
    wb.build(kernel(text))(np.array(values, np.uint64), y)
    assert y.tolist() == [[float(n) for n in (x // 3, 0, x % 7 - 9, -(x >> 8))] for x in values]


def test_pytorch_passes_bf16_in_place():
    torch = pytest.importorskip("torch")
    x = torch.linspace(-4, 4, 24, dtype=torch.bfloat16).reshape(4, 6).T
    y = torch.zeros(6, 4, dtype=torch.bfloat16)
    wb.ops.relu((6, 4), dtype=bf16)(x, y)
    assert torch.equal(y, x.relu())


def test_the_judge_allows_for_bf16_and_no_more():
    text = "def f(A: bf16[8, 32], S: bf16[8]):\n for i in range(8):\n  S[i] = 0\n"
    plain = kernel(text + "  for k in range(32):\n   S[i] += A[i, k] * A[i, k]")
    judge = judge_of(plain, wb.Target())

    def times(factor):
        return lambda x: np.copyto(x[1], (f32(x[0]) ** 2).sum(1) * factor, "unsafe")

    assert not judge.mismatch(times(1.0))
    assert "S[0] is" in judge.mismatch(times(1.3))


def with_bf16_instructions(monkeypatch, make):
    """What `make` gives on a CPU that has `vdpbf16ps`. That is compiled, and never run."""
    like = wb.Target("cpu", arch="avx512").processor
    other = replace(like, name="cooperlake", features=like.features | {"avx512bf16"})
    with monkeypatch.context() as patch:
        patch.setattr(wb.Target, "processor", other)
        return make()


def test_bf16_products_use_the_dot_instruction_where_there_is_one(monkeypatch):
    plain = wb.ops.matmul(72, 64, 66, bf16, out_dtype=f32)

    def scheduled():
        sch, target = wb.Schedule(plain), wb.Target("cpu", 1, "avx512")
        schedule_by_default(sch, target)
        return sch, build_kernel(sch.mod.kernels[0], target, use_cache=False).source("asm")

    sch, assembly = with_bf16_instructions(monkeypatch, scheduled)
    assert "vdpbf16ps" in assembly
    a, b, c = example_arrays(plain)
    wb.build(sch)(a, b, c)  # With the intrinsic's code for this CPU.
    np.testing.assert_allclose(c, f32(a) @ f32(b), atol=1e-5)


def test_a_model_with_bf16_weights():
    net = Net(opset=21)
    x = net.weights(5, 32).astype(BFLOAT)
    w = net.weights(32, 64).astype(BFLOAT)
    product = net.Cast(net.Relu(net.MatMul(net.input(x.shape, array=x), w)), to=TensorProto.FLOAT)
    (y,) = wb.build(wb.load_onnx(net.model(product)))({"x": x})
    np.testing.assert_allclose(y, np.maximum(f32(x) @ f32(w), 0), rtol=2**-8, atol=1e-5)
