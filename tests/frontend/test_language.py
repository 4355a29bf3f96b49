"""The kernel language means what Python does with the same text, and prints back exactly."""

import math
import pickle
import types

import numpy as np
import pytest

import workbench as wb
from tests.support import assert_close, kernel, run_as_python
from workbench import erf, exp, f32, grid, i32
from workbench.ir.printer import structural_key
from workbench.runtime.arguments import example_arrays

HEADER = "def k(A: f32[6], B: f32[6], M: f32[6, 6], I: i32[6], U: u8[6], H: f16[6], D: f64[6]):\n"
BODIES = [
    "for i in range(6):\n B[i] = max(A[i], M[i, 0]) + min(A[i], 1) - abs(A[i]) ** 2",
    "for i in range(6):\n I[i] = (i - 5) // 3 * 10 + (i - 5) % 3 + i // -4 + i % -4",
    "for i in range(6):\n U[i] = U[i] * 200 + 100",
    "for i in range(6):\n I[i] = (I[i] << 3 ^ U[i] | 5) & ~i",
    "for i in range(6):\n D[i] = I[i] * A[i] + U[i] / 3 + H[i] * 0.1",
    "for i in range(6):\n B[i] = A[i - 1] if i > 0 else -inf",
    "for i in range(6):\n B[i] = A[i + 1] if i < 5 and A[i + 1] > 0 else 0",
    "for i in range(6):\n B[i] = 1 if 1 <= i < 4 or not A[i] > 0 else 2",
    "for i in range(6):\n for j in range(i + 1):\n  B[i] += M[i, j]",
    "for i in range(6):\n B[i] = 1.0\n for j in range(i + 1, 6):\n  B[i] *= M[i, j]",
    "for i in range(6):\n for j in range(max(i - 1, 0), min(i + 2, 6)):\n  B[i] += A[j]",
    "for i in range(5, 0, -2):\n B[i - 1] = B[i] + A[i]",
    "for i in reversed(range(1, 6)):\n for j in range(i, 6, 2):\n  M[i - 1, j] += M[i, j]",
    "for i in range(-2, 4):\n B[i + 2] = i",
    "for i in range(3):\n for j in range(i * i, 5 if i % 2 else 6):\n  B[i] += A[j]",
    "for i in range(6):\n I[i] = 2**i + (-1) ** i\nreturn",
    "for inf in range(6):\n nan = A[inf]\n B[inf] = max(nan, -math.inf)\n D[inf] = math.nan",
    "for i in range(3, 3):\n B[i] = 0",
    "for i, j in grid(6, 6):\n if i == j:\n  M[i, j] = 1\n elif i < j:\n  M[i][j] = 2",
    "for i in range(6):\n if A[i] > 0:\n  A[i] = -1\n  B[i] = 3\n else:\n  A[i] = 1",
    "for i in range(6):\n if A[i] > 0:\n  x = 1\n else:\n  x = A[i]\n B[i] = x",
    "total = 0.0\nfor i in range(6):\n total += A[i]\n B[i] = total",
    "for i in range(6):\n acc = 0\n for j in range(6):\n  acc = acc + M[i, j]\n B[i] = acc",
    "best = -1\nfor i in range(6):\n if A[i] > 9:\n  best = U[i]\nI[0] = best",
    "at = 0\nfor i in range(6):\n if A[i] > A[at]:\n  at = i\nI[0] = at",
    "for i in range(3):\n A[i], A[5 - i] = A[5 - i], A[i]",
    "a, b = 0, 1\nfor i in range(6):\n a, b = b, a + b\n I[i] = a",
    "for i in range(6):\n x = A[i]\n A[i] = 0\n B[i] = x\n x = I[i]\n I[i] = x + 1",
    "for i in range(6):\n T: f32[2]\n T[0] = A[i]\n T[1] = T[0] * 2\n B[i] = T[1]",
    "for i in range(6):\n B[U[i] % 6] += A[I[i] % 6]",
    "for i in range(A.shape[0]):\n j = len(A) - 1 - i\n B[j] = np.tanh(A[i]) + math.erf(A[i])",
    "for i in range(6):\n I[i] = i32(A[i] * 9) + math.floor(A[i] * 9) + (A[i] > 0)",
    "for i in range(6):\n B[i] = wb.max(A[i], 0, i) + np.minimum(A[i], 0) + wb.rsqrt(i + 1)",
    "for i in range(6):\n B[i] = abs(A[i]) ** f32(2) + abs(A[i]) ** 1.5 + 2 ** -1 + math.pi",
    "for _ in range(2):\n for _ in range(3):\n  I[0] += 1",
    "S: f32[()]\nS[...] = 0\nfor i in range(6):\n S[()] += A[i]\nB[0] = S[()]",
]


def text_of(body):
    return HEADER + "".join(f"    {line}\n" for line in body.splitlines())


@pytest.mark.parametrize("body", BODIES)
def test_means_what_python_does_and_prints_back(body):
    parsed = kernel(text_of(body))
    expected, actual = example_arrays(parsed), example_arrays(parsed)
    run_as_python(text_of(body), expected)
    wb.build(parsed, "reference")(*actual)
    assert_close(actual, expected)
    assert wb.parse(parsed.script()) == parsed


@pytest.mark.parametrize(
    ("body", "line", "advice"),
    [
        ("while True:\n pass", 2, "never ends"),
        ("break", 2, "inside a loop"),
        ("B = A", 2, "use one element"),
        ("B[0] = sum(A)", 2, "accumulate"),
        ("B[0] = expp(A[0])", 2, "did you mean exp"),
        ("B[0] = M[0]", 2, "takes 2 indices"),
        ("B[0.5] = 1", 2, "use //"),
        ("B[-1] = 1", 2, "outside B"),
        ("for i in range(7):\n B[i] = 1", 3, "i=6"),
        ("for x in A:\n pass", 2, "range(...)"),
        ("for i in range(0, 6, I[0]):\n B[i] = 1", 2, "step of a range"),
        ("for i in range(6):\n for i in range(6):\n  pass", 3, "another name"),
        ("for i in range(6):\n x = A[i]\nB[0] = x", 4, "before any loop"),
        ("T: f32[6]\nB[0] = T[0]", 3, "store to it first"),
        ("U[0] = 300", 2, "does not fit"),
        ("print(A[0])", 2, "remove it"),
        ("B[0] = (1 +", 2, "never closed"),
        ("for i in parallel(1, 6):\n B[i] = B[i - 1]", 2, "i=1"),
        ("for i in thread_binding(6, thread='x'):\n B[i] = 0", 2, "threadIdx.x"),
    ],
)
def test_errors_point_at_their_line_and_say_what_to_write(body, line, advice):
    with pytest.raises(wb.ParseError) as caught:
        wb.parse(text_of(body))
    assert caught.value.line == line
    assert advice in caught.value.reason
    assert text_of(body).splitlines()[line - 1].strip() in str(caught.value)


CLEAN = "@wb.kernel\ndef k(A: f32[4]):\n    for i in range(4):\n        A[i] = 1.0\n"


@pytest.mark.parametrize(
    "pasted",
    [
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("    ", "\t"),
        CLEAN.replace("    ", "\u00a0" * 4),
        "\ufeff" + CLEAN,
        "".join(f"\t  {line}\n" for line in CLEAN.splitlines()) + "# done\n",
        CLEAN.replace("):\n", '):  # why\n    """Fill."""\n', 1).rstrip(),
        CLEAN.removeprefix("@wb.kernel\n"),
        f"```python\n{CLEAN}```\n",
        f"%%time\nimport workbench as wb\n{CLEAN}k(np.zeros(4))\n",
        "N: int = 2 * 2\nSHAPE = (N,)\n" + CLEAN.replace("[4]", "[SHAPE]").replace("4", "N"),
        "import numpy as xp\nfrom math import exp as e\n" + CLEAN.replace("1.0", "e(xp.sin(0.0))"),
        CLEAN.replace("\n", "\n    "),
        CLEAN.encode("utf-16"),
        ("# café\n" + CLEAN).encode("latin-1"),
    ],
)
def test_pasted_text_parses_as_clean_text(pasted):
    assert wb.parse(pasted) == wb.parse(CLEAN)


def test_text_is_never_executed(tmp_path):
    touch = f"open({str(tmp_path / 'made')!r}, 'w')"
    assert wb.parse(f"x = {touch}\n{CLEAN}{touch}\n") == wb.parse(CLEAN)
    with pytest.raises(wb.ParseError):
        wb.parse(CLEAN.replace("1.0", touch))
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "body",
    [
        "B[0] = " + " + ".join(["A[0]"] * 5000),
        "B[0] = " + "(" * 500 + "1" + ")" * 500,
        "I[0] = " + "(" * 40 + "I[0]" + " ** 8)" * 40,
        "B[0] = " + "isnan(" * 60 + "A[0]" + ")" * 60,
        "I[0] = " + "(" * 20 + "3" + " ** 64)" * 20,
        "for i in unrolled(100000):\n B[0] = 1",
        "T: f32[1 << 40, 1 << 40]",
        "\n".join(f"{' ' * n}for i{n} in range(2):" for n in range(95)) + "\n" + " " * 95 + "pass",
    ],
    ids=range(8),
)
def test_what_is_past_the_limits_is_refused(body):
    with pytest.raises(wb.ParseError):
        wb.parse(text_of(body))


@pytest.mark.parametrize("step", ["x{0} * x{0}", "x{0} // 2 + x{0} // 3"])
def test_repeated_squaring_stays_small(step):
    lines = "".join(f" x{n + 1} = {step.format(n)}\n" for n in range(60))
    assert len(kernel(text_of(f"for i in range(6):\n x0 = i\n{lines} B[i] = x60")).script()) < 1e5


def test_repeated_powers_stay_small():
    assert len(kernel(text_of("B[0] = " + "(" * 40 + "A[0]" + " ** 4)" * 40)).script()) < 1e4


def test_numbers_are_captured_as_they_are_now():
    scale, shape, config = 3, [4], types.SimpleNamespace(shift=0.5, sizes={"n": 4})

    @wb.kernel
    def apply(A: f32[shape], B: f32[4]):
        for i in grid(config.sizes["n"]):
            B[i] = exp(A[i]) * scale + erf(A[i]) + config.shift + math.e

    scale = 4
    A, B = np.ones(4, np.float32), np.zeros(4, np.float32)
    wb.build(apply, "reference")(A, B)
    np.testing.assert_allclose(B, 4 * math.e + math.erf(1) + 0.5, rtol=1e-6)


def test_a_notebook_cell_is_read_and_its_errors_count_from_the_cell(monkeypatch):
    cell = "import workbench as wb\nfrom workbench import f32\n" + CLEAN.replace("1.0", "[1]")
    name = "/tmp/ipykernel_1/2.py"
    entry = (len(cell), None, cell.splitlines(True), name)
    monkeypatch.setitem(__import__("linecache").cache, name, entry)
    with pytest.raises(wb.ParseError, match=r"^line 6, column 16"):
        exec(compile(cell, name, "exec"), {"__name__": "__main__"})


M, N = wb.sizes("M N")
PADDED = N + 2


@wb.kernel
def windows(Q: f32[N * N], A: f32[M, PADDED], B: i32[M, N]):
    for i, j in grid(M, N):
        B[i, j] = i32(np.maximum(A[i, j], A[i, j + 2]) + Q[j * N])


def test_open_sizes_come_from_the_arrays():
    A, B = np.arange(10, dtype=np.float32).reshape(2, 5), np.zeros((2, 3), np.int32)
    windows(np.zeros(9, np.float32), A, B=B)
    np.testing.assert_array_equal(B, A[:, 2:])
    assert windows.specialize(M=2, N=3).params[1].shape == (2, 5)


def test_a_kernel_with_open_sizes_prints_and_pickles():
    fixed = windows.specialize(M=2, N=3)
    assert wb.parse(windows.script()) == windows
    assert wb.parse(windows.script()).specialize(M=2, N=3) == fixed
    assert wb.parse(windows.script())["windows"].specialize(M=2, N=3) == fixed
    assert wb.parse(windows.script(), sizes={"M": 2, "N": 3}) == fixed
    assert pickle.loads(pickle.dumps(windows)).specialize(M=2, N=3) == fixed


@pytest.mark.parametrize(
    "misuse",
    [
        lambda: windows.specialize(K=2),
        lambda: windows.specialize(N=-1),
        lambda: range(N),
    ],
)
def test_open_sizes_are_named_where_fixed_ones_are_needed(misuse):
    with pytest.raises(wb.ArgumentError, match=r"\bN\b"):
        misuse()


def test_the_key_ignores_names_and_nothing_else():
    text = (
        "def {0}({1}: f32[8, 8], {2}: f32[16]):\n"
        "    {3}: f32[16]\n"
        "    for {4}, {5} in grid(8, 8):\n"
        "        if {4} + {5} < 9 and {4} != {5}:\n"
        "            {3}[{4} + {5}] = {1}[{4}, {5}]\n"
        "            {2}[({4} + {5}) % 5 + {4} // 2 + {5} // 2] += {3}[{4} + {5}] * ({4} - {5})\n"
    )
    first = text.format(*"fABTij")
    for names in ("gBATji", ("z", "b1", "b0", "s0", "l01", "l00")):
        assert structural_key(kernel(text.format(*names))) == structural_key(kernel(first))
    edits = [("< 9", "< 8"), ("A[i, j]", "A[j, i]"), ("f32", "f64"), ("+=", "-="), ("i - j", "j")]
    keys = {structural_key(kernel(first.replace(*edit))) for edit in [("", ""), *edits]}
    assert len(keys) == len(edits) + 1


def test_any_name_survives_printing():
    module = wb.Module({'a "b"\n': kernel(CLEAN), "a__b__": kernel(CLEAN), "for": kernel(CLEAN)})
    assert wb.parse(module.script()) == module
