"""Names, values, library functions and calls mean in a kernel what they mean to Python."""

import importlib.util
import math
import pickle
import textwrap
import warnings

import numpy as np
import pytest

import workbench as wb
from tests.frontend.function_fuzzer import HEADER, run_cell
from tests.support import assert_close, kernel
from workbench import f32

SIGNATURE = "A: f32[4], B: f64[4], U: u8[4], H: f16[4], L: i64[4]"


def arrays():
    return [
        np.array([1.5, -2, 0.25, 3], np.float32),
        np.zeros(4),
        np.full(4, 200, np.uint8),
        np.full(4, 200, np.float16),
        np.full(4, 1900000000000000051),
    ]


def module(before, body):
    loop = textwrap.indent(textwrap.dedent(body), " " * 8)
    return (
        f"{HEADER}{textwrap.dedent(before)}\ndef f({SIGNATURE}):\n    for i in range(4):\n{loop}\n"
    )


def made(before, body):
    return wb.kernel(run_cell(module(before, body))["f"])


def assert_means_what_python_does(function, made, targets=("reference",)):
    expected = arrays()
    function(*expected)
    for target in targets:
        actual = arrays()
        wb.build(made, target)(*actual)
        assert_close(actual, expected)
    assert wb.parse(made.script()) == made


BUMP = "def bump(X):\n    X[0] += 1\n    return X[0]\n"
CASES = {
    "own sigmoid": ("def sigmoid(x):\n    return x / (1 + abs(x))", "B[i] = sigmoid(A[i])"),
    "own max": ("max = lambda a, b: a + b", "B[i] = max(A[i], 2)"),
    "renamed": (
        "from math import cos as sin\nfrom builtins import min as max",
        "B[i] = max(sin(i), 0)",
    ),
    "renamed library": ("import math as np", "B[i] = np.pow(U[i], 2)"),
    "math gives floats": ("", "B[i] = math.pow(U[i], 2) + math.exp(H[i] / 10) + math.fabs(i) / 2"),
    "numpy gives i64": ("", "B[i] = np.maximum(i, 2) * U[i] + np.where(i > 0, 1, 0) * U[i] * 2"),
    "numpy gives f64": ("", "B[i] = np.sqrt(2.0) * H[i] * 1000 + np.clip(i, 1, 2) * U[i]"),
    "numpy takes u8 as f16": ("", "B[i] = np.sqrt(U[i]) + wb.sqrt(U[i]) * wb.sqrt(2.0)"),
    "whole numbers": ("", "L[i] = round(L[i]) + math.floor(A[i])\nB[i] = np.round(U[i]) + 2"),
    "Python's booleans": ("", "B[i] = bool(A[i]) + math.isnan(A[i]) + bool(i) + ~(i > 1)"),
    "own scope": ("k = 2\ndef g(x):\n    return x * k", "k = 5\nB[i] = g(A[i]) + k"),
    "defaults": (
        "k = 2\ndef g(x, /, y=k, *more, z=None, how='a'):\n"
        "    return x * y + len(more) + (0 if z is None else z) + (how == 'a')\nk = 3",
        "B[i] = g(A[i]) + g(i, z=A[i], y=k) + g(1, *(2, 3, 4), how='b')",
    ),
    "functions as arguments": (
        "def twice(g, x):\n    return g(g(x))\ndef four(x):\n    return twice(math.sin, x)",
        "B[i] = twice(four, A[i])",
    ),
    "tuples": (
        "def order(a, b):\n    if a > b:\n        a, b = b, a\n    return a, b",
        "low, high = order(A[i], A[3 - i])\nB[i] = low * 10 + high",
    ),
    "a loop over an array": (
        "def total(X, n):\n    s = 0.0\n    for i in range(n):\n        s += X[i]\n    return s",
        "B[i] = total(A, i + 1) - total(A, len(A))",
    ),
    "return from a loop": (
        "def find(X, x):\n    for i in range(len(X)):\n        if X[i] < x:\n"
        "            return i, X[i]\n        X[i] += 1\n    return -1, 0",
        "at, value = find(A, i - 1)\nB[i] = at * 100 + value",
    ),
    "a guard by return": (
        "def next_of(X, i):\n    if i == 3:\n        return 0\n    return X[i + 1]",
        "B[i] = next_of(A, i)",
    ),
    "a procedure": (
        "def flip(X, Y, i):\n    if X[i] > 0:\n        X[i] = -X[i]\n        return\n    Y[i] = 7",
        "flip(A, A, i)",
    ),
    "left to right": (BUMP, "B[i] = A[0] + bump(A) * A[0] - bump(A)"),
    "augmented": (BUMP, "A[0] += bump(A)"),
    "value before index": (BUMP, "B[int(bump(A)) % 4] = A[0]"),
    "short circuits": (BUMP, "B[i] = (A[0] < 3 and bump(A) > 0) + (i > 1 or 9 < A[0] < bump(A))"),
    "one arm": (BUMP, "B[i] = bump(A) if A[0] < 3 else -A[0]"),
    "tested once": (BUMP, "if A[0] < 3:\n    B[i] = bump(A)\nelse:\n    B[i] = 9"),
    "arguments are values": (
        BUMP + "def g(x, X):\n    return bump(X) * 10 + x",
        "B[i] = g(A[0], A)",
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_functions_and_text_mean_what_python_does(name):
    text = module(*CASES[name])
    function = run_cell(text)["f"]
    result = wb.kernel(function)
    assert_means_what_python_does(function, result, ("reference", "cpu"))
    assert wb.parse(text) == result


SCOPES = {
    "a caller's local": "k = 2\n{f}\ndef caller(k):\n    return wb.kernel(f)\nmade = caller(3)",
    "a class attribute": "k = 2\nclass C:\n    k = 3\n{  f}\n    made = wb.kernel(f)\n"
    "f, made = C.f, C.made",
    "a closure": "k = 3\ndef outer(k):\n{  f}\n    return f\nf = outer(2)\nmade = wb.kernel(f)",
    "a private name": "_C__k = 2\nclass C:\n{  private}\nf = C.f\nmade = wb.kernel(f)",
    "a method": "class C:\n    k = property(lambda self: 2)\n"
    "    def times(self, x):\n        return x * self.k\n"
    "k = 1\nfloat = C().times\n{f}\nmade = wb.kernel(f)",
}


@pytest.mark.parametrize("future", ["", "from __future__ import annotations\n"])
@pytest.mark.parametrize("name", SCOPES)
def test_names_are_the_functions_own(name, future):
    f = f"def f({SIGNATURE}):\n    for i in range(4):\n        B[i] = float(A[i]) * k"
    text = SCOPES[name].replace("{f}", f).replace("{  f}", textwrap.indent(f, "    "))
    text = text.replace("{  private}", textwrap.indent(f.replace("* k", "* __k"), "    "))
    scope = run_cell(f"{future}{HEADER}{text}\n")
    assert_means_what_python_does(scope["f"], scope["made"])
    B = np.zeros(4)
    scope["f"](np.ones(4, np.float32), B, None, None, None)
    assert (B == 2).all()


@pytest.mark.parametrize("future", ["", "from __future__ import annotations\n"])
def test_annotations_see_the_scope_of_the_definition(future):
    scope = run_cell(f"""{future}{HEADER}
n = m = 9
def outer(m):
    class C:
        n = 3
        @wb.kernel(name=f"k{{m}}", annotations={{"sizes": [m, n]}})
        def f(A: f32[n, m], B: "f32[n]"):
            T: f32[n, m]
            T[0, 0] = A[0, 0]
    return C.f
def plain(m):
    def f(A: f32[m]):
        pass
    return f
""")
    result = scope["outer"](5)
    assert [each.shape for each in result.buffers] == [(3, 5), (3,), (9, 5)]
    assert (result.name, result.annotations) == ("k5", (("sizes", (5, 3)),))
    try:
        assert wb.kernel(scope["plain"](2)).params[0].shape == (2,)
    except wb.ParseError as error:
        assert future and "names m, which is a local of an enclosing scope" in error.reason


@pytest.mark.parametrize(
    ("before", "body", "reason"),
    [
        ("def g(x):\n    return g(x - 1) if x > 0 else 0", "B[i] = g(i)", "g calls itself"),
        ("def g(x):\n    return h(x)\ndef h(x):\n    return g(x)", "B[i] = g(i)", "recursion"),
        ("def g(x):\n    if x > 0:\n        return 1", "B[i] = g(i)", "on every path"),
        ("def g(x):\n    pass", "B[i] = g(i)", "is None"),
        ("def g(x):\n    pass", "g(i, 2)", "too many positional"),
        ("def g(x):\n    del x", "g(i)", "in a call of g on line 9"),
        ("def g(x):\n    return i", "B[i] = g(1)", "i is not defined"),
        ("def range(n):\n    return [0]", "B[i] = 1", "range is a name of your own"),
        ("exp = 2", "B[i] = exp(A[i])", "exp is a variable here"),
        ("from cmath import exp", "B[i] = exp(A[i])", "exp"),
        ("", "B[i] = np.max(A[i], 0)", "has no axis 0"),
        ("", "B[i] = np.where(i > 1, U[i], -1)", "does not fit"),
        ("", "T: f32[:]", "wb.sizes"),
        ("", "B[-1] = 0", "write 3"),
    ],
)
def test_refusals_name_their_cause(before, body, reason):
    for read in (made, lambda *parts: wb.parse(module(*parts))):
        with pytest.raises(wb.ParseError) as caught:
            read(before, body)
        assert reason in caught.value.reason


def test_an_axis_with_no_size_mentions_open_sizes():
    with pytest.raises(wb.ParseError, match=r"wb\.sizes"):

        @wb.kernel
        def f(y: f32[:]):
            y[0] = 1


def test_inlining_has_a_limit(monkeypatch):
    monkeypatch.setattr("workbench.frontend.calls.MAX_INLINED", 500)
    chain = "".join(f"def g{n + 1}(x):\n    g{n}(x)\n    g{n}(x)\n" for n in range(40))
    with pytest.raises(wb.ParseError, match="more than 500 statements"):
        made(f"def g0(x):\n    pass\n{chain}", "g40(i)")


def test_a_function_of_names_and_branches_stays_in_its_block():
    leaky = "def leaky(x, a=0.5):\n    y = x * a\n    if x < 0:\n        return y\n    return x"
    by_hand = made("", "B[i] += A[i] * 0.5 if A[i] < 0 else A[i]")
    assert made(leaky, "B[i] += leaky(A[i])") == by_hand


def test_a_row_is_passed_without_a_copy():
    def double(row):
        for j in range(len(row)):
            row[j] *= 2

    @wb.kernel
    def f(M: f32[3, 2]):
        for j in range(1, 3):
            double(M[j])

    M = np.ones((3, 2), np.float32)
    wb.build(f, "reference")(M)
    assert M.tolist() == [[1, 1], [2, 2], [2, 2]]


def test_math_of_an_f32_that_becomes_an_f32_is_computed_as_one():
    body = "A[i] = -{0}.exp(A[i]) * A[i] + {0}.pow(A[i], 2)"
    assert made("", body.format("math")) == made("", body.format("wb"))


def test_a_function_defined_below_is_not_taken_for_the_built_in():
    text = module("", "B[i] = sigmoid(A[i])") + "made = wb.kernel(f)\ndef sigmoid(x):\n return x\n"
    with pytest.raises(wb.ParseError, match="defined further down"):
        run_cell(text)


def test_values_are_captured_once_with_open_sizes_too():
    N, config, table = wb.sizes("N"), {"scale": 2.0, "rare": [[5.0]]}, [1.0, 3.0]

    def shifted(x, settings):
        return x + settings["scale"] + table[N % 2]

    @wb.kernel
    def f(A: f32[N]):
        for i in range(N):
            A[i] = config["rare"][0][0] if N == 3 else shifted(config["scale"], config)

    @wb.kernel
    def plain(A: f32[N]):
        for i in range(N):
            A[i] = halved(config["scale"]) + table[N % 2]

    config["scale"] = config["rare"][0][0] = table[1] = 100.0
    for each in (f, pickle.loads(pickle.dumps(f))):
        for size, expected in [(2, 5), (3, 5), (5, 7)]:
            A = np.zeros(size, np.float32)
            wb.build(each.specialize(N=size), "reference")(A)
            assert (A == expected).all()
    assert wb.parse(plain.script()) == plain
    assert wb.parse(plain.script(), sizes={"N": 3}) == plain.specialize(N=3)


def halved(x):
    return x / 2


FACTORIES = """import workbench as wb
from workbench import f32
def ones():
    def f(A: f32[1]):
        A[0] = 1.0
    return wb.kernel(f)
def twos():
    def f(A: f32[1]):
        A[0] = 2.0
    return wb.kernel(f)
"""


@pytest.mark.parametrize(
    "edited",
    [
        "\n" * 4 + FACTORIES,
        "\n" + FACTORIES,
        FACTORIES.replace("2.0", "2.25"),
        "x = 1\n",
        "(\n" * 20,
    ],
)
def test_a_file_that_changed_since_its_import_is_noticed(tmp_path, edited):
    path = tmp_path / "factories.py"
    path.write_text(FACTORIES)
    spec = importlib.util.spec_from_file_location("factories", path)
    spec.loader.exec_module(factories := importlib.util.module_from_spec(spec))
    original = factories.twos()
    path.write_text(FACTORIES.replace("f32[1]", "f32[100]") + "def unfinished(\n")
    assert factories.twos() == original
    path.write_text(edited)
    with pytest.raises(wb.ParseError, match="reload"):
        factories.twos()


def test_an_assertion_that_pytest_rewrote_is_no_changed_file():
    def f(A: f32[1]):
        assert A[0] > math.pi

    with pytest.raises(wb.ParseError, match="`assert` is not supported"):
        wb.kernel(f)


@pytest.mark.parametrize(
    "rebinding",
    [
        "from config import S",
        "from config import *",
        "import config as S",
        "class S: pass",
        "del S",
        "if fast:\n    from config import S",
        "def change():\n    global S\n    S = 3\nchange()",
        "S = [2]\nT = S\nT.append(1)",
    ],
)
def test_a_constant_that_text_may_have_changed_is_refused(rebinding):
    with pytest.raises(wb.ParseError, match="S comes from code that is not run"):
        wb.parse(f"S = 2\n{rebinding}\n@wb.kernel\ndef f(A: f32[1]):\n    A[0] = S\n")


def test_printed_kernels_and_buffers_may_have_the_names_of_functions():
    text = "def f(max: f32[2], f32: f32[2]):\n for exp in grid(2): max[exp] = max(exp(f32[0]), 0)"
    both = wb.Module({"exp": kernel(text), "other": kernel(text)})
    assert wb.parse(both.script()) == both


@pytest.mark.parametrize(
    ("start", "term", "total"), [("0", "U", 32), ("i64(0)", "U", 800), ("0.0", "A", 2.75)]
)
def test_a_narrow_accumulator_gets_a_warning(start, term, total):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        result = made("", f"s = {start}\nfor k in range(4):\n    s += {term}[k]\nB[i] = s")
    assert ["s = i64(" in str(each.message) for each in caught] == [True] * (total == 32)
    actual = arrays()
    wb.build(result, "reference")(*actual)
    assert (actual[1] == total).all()
