"""Each line of Python gives what numpy gives, at two sets of sizes."""

import re
from pathlib import Path

import numpy as np
import pytest

import workbench as wb
from tests.frontend.arrays.fuzzer import array_meaning
from tests.frontend.arrays.support import assert_same, function_of, numbers, outcome, plain
from workbench.frontend.arrays import reading, table  # noqa: F401 (the first fills the table)

EXPRESSIONS = """
A[1:, ::2], A[::-1, -1], A[-2], A[None, ..., 1:-1, None], A[-9:99], A[3:1], x[k::-1], A[k, -k]
A[p], A[:, p % 3], A[p, p % 3], A[p[:, None], p % 3], T[p, :, 0], T[:, p % 2, 1], x[[0, -1]]
A + y, x[:, None] * y, 2 / A - k, -A % 3, A // 2, A**2, 2.0**y, (A > 0) & ~(y < 1), abs(p) ** 3
p / 2, p + 1.5, p * np.float32(2), h + 1.5, h * p[0], h + A[0, 0], (p > 0) + (p < 3), p << 2
np.where(A > 0, A, y), np.clip(A, -1, y), A.clip(0), np.round(A, 1), A.round(), np.around(p, -1)
A.sum(), T.sum(axis=(0, 2), keepdims=True), np.sum(p), (A > 0).sum(0), h.sum(), np.prod(y)
A.mean(0), np.mean(p), h.mean(), A.std(axis=1, ddof=1), np.std(T), np.var(A, 0), h.var(), p.prod()
A.min(), T.max(-1), np.amin(p), np.amax(A, 0, keepdims=True), np.min(h), np.max(A > 0)
A.argmax(), T.argmin(1), np.argmin(x), np.argmax(A > 0, axis=0, keepdims=True), np.count_nonzero(p)
(A > 8).any(0), np.all(A > -9), np.any(p), A.all(1), np.trace(A), A.trace(), np.cov(A)
np.cumsum(A, 1), A.cumsum(), np.cumprod(y), p.cumprod(), np.cumsum(A[:, :1] @ y[None, :1], 1)
A @ y, x @ A, A @ A.T, y @ y, T @ A.T[:, :2], np.dot(A.T, x), A.dot(2), np.matmul(p, p)
np.dot(T, A.T), np.outer(x, p), np.vdot(A, A), np.add.outer(x, y), np.subtract.outer(x, p)
np.multiply.outer(A, x), np.minimum.outer(x, y), np.maximum.outer(p, p), h @ h
np.einsum("ij,j->i", A, y), np.einsum("ij,ik,kl", A, A, A.T), np.einsum("...k,k", T, y)
A.reshape(-1), np.reshape(T, (-1, len(y))), x.reshape(1, -1, 1), A.T.ravel(), A.flatten()
A.T, T.transpose(2, 0, 1), np.transpose(T), np.swapaxes(T, 0, 1), T.swapaxes(1, 2), np.ravel(T)
np.flip(A), np.flip(T, 1), np.moveaxis(T, 0, -1), np.expand_dims(x, 0), np.squeeze(A[:1], 0)
np.roll(A, k, 0), np.roll(A, (1, -1), (0, 1)), np.roll(x, 99), np.diff(A), np.pad(A, (1, 2))
np.concatenate((A, A[:1])), np.stack([x, p], 1), np.hstack((x, y)), np.vstack((y, A))
np.triu(A, 1), np.tril(A), np.diag(x), np.diag(A), np.diagonal(A), A.diagonal(), A[:1].squeeze()
np.take(A, p, 0), x.take(p), np.take(A, 1, axis=1), np.ascontiguousarray(A.T), np.shape(T)
A.astype(np.int32), np.astype(p, float), A.astype("f4"), np.float32(y), A.astype(p.dtype)
np.zeros((2, k)), np.ones(k, int), np.full(A.shape, k), np.eye(k, 3, 1), np.identity(3, bool)
np.zeros_like(p), np.ones_like(A, np.uint8), np.full_like(p, 2.5), np.copy(A), A.copy()
np.arange(k), np.arange(9, k, -2), np.arange(0, 1, 0.25), np.linspace(0, k, len(x))
np.linspace(1, 2, 4, False), np.array([k, 1.5]), np.array(A), np.asarray(x, np.float32)
np.meshgrid(x, y), np.finfo(h.dtype).eps, np.iinfo(np.int16).max, x[0].item(), A.size, T.ndim
A[A > 0].sum(), x[x > -9].mean(), (A[A < 0] ** 2).max(), A[x > -9].sum(0), len(x[x > 0])
sum(x), max(p), min(k, 3), any(x > 0), len(A), k if x[0] > 0 else 0, None, "text", (k, (x,))
""".strip().splitlines()

STATEMENTS = """
x[1:] = x[:-1]; y[:] = y[::-1]; A[1:] += A[:-1]; T[..., 0] -= T[..., 1]
A -= A[0]; A /= A[1, 1]; x[:] = x.sum() - x; y[:] = A.T @ (A @ y)
x[:k] = (A @ y)[:k]; x[1:] += (A @ y)[1:]; y += x @ A; p[:] = x
A[A < 0] = 0; x[x > 1] *= 2; T[p > 0] = y; A[:, y > 0] = -1; h[h > 0] = np.sqrt(h[h > 0])
x[p] = 1; A[p] += A; h[p] = h; p[p] = p[::-1]
row = A[1]; row += 1; column = A.T[0]; column[::2] = 7; flat = T.reshape(-1); flat[1] = 0
old = x * 2; kept = x.copy(); x[:] = 0; return old, kept
b = a = np.zeros(3); a[0] = 1; return b
a, b, c = np.empty(3), np.empty_like(A), np.ndarray(2); a.fill(k); b[:] = c[:] = 1; return a, b, c
np.fill_diagonal(A, 0); np.multiply(x, 2, out=x); np.sum(A, axis=0, out=y)
x[0], x[1] = x[1], x[0]; A[[0, 1]] = A[[1, 0]]; A[0], A[1] = A[1], A[0]
n, m = A.shape; a, b = T.transpose(1, 0, 2); return a - b, n * m
s = x @ x; x[0] = s; t = s; s += 1; return s, t
""".strip().splitlines()

BLOCKS = """
for i in range(len(A)):
    A[i, i + 1 :] -= x[: i + 1].sum() * A[i - 1, i + 1 :]

for i in range(1, len(x)):
    x[:i] = np.roll(x[:i] * 2, 2)
    A[: i * i, 0] += x[i]
    y[i - 2 :: 2] -= x[: 7 % i].sum() + A[i - 3 : i + 2, 1].sum()

for row in A:
    row -= row.max()
for i, (a, b) in enumerate(zip(x, p), 1):
    y[i % 2] += a * b
for v in reversed(y):
    x += v

a, b = x, np.zeros_like(x)
for _ in range(k + 1):
    b[1:] = a[:-1] + 1
    a, b = b, a
return a, b

for _ in range(k):
    x = x[::-1] * 2 + p
return x

for _ in range(k):
    x += 1
    x = x * 2
return x

count = 0
while abs(x).max() > 0.5 and count < 9:
    x = x / 2
    count += 1
return x, count

for i in range(len(x)):
    if x[i] > 0:
        return i, A[i] * 2
return -1, np.zeros_like(y)

if x[0] > x[1]:
    z = x + 1
elif x[2] > 0:
    return x * 0
else:
    z = -x
z[0] = 5
return z

if A.ndim == 3 or A.dtype == np.float32:
    raise ValueError("no")
for i in range(1, len(A)):
    last = A[i] + A[i - 1]
return last, i

total = 0.0
for i in range(len(x) - 1):
    low, high = abs(p[i]), abs(p[i + 1])
    total += x[low:high] @ A[low:high, 0]
return total

for i in range(k - 9):
    A += np.ones(99)
for shift in (1, -1):
    x += np.roll(x, shift)
""".strip().split("\n\n")


def arguments(n, m):
    places = np.random.default_rng(n).integers(-n, n, n)
    arrays = numbers(n, m), numbers(n, 2, m), numbers(n), numbers(m), places
    return *arrays, numbers(n, dtype=np.float32), n // 2


@pytest.mark.parametrize("body", [*(f"return {x}" for x in EXPRESSIONS), *STATEMENTS, *BLOCKS])
def test_it_means_what_it_does_in_numpy(body):
    function = function_of("A, T, x, y, p, h, k", body)
    run = plain(wb.kernel(function))
    for given in (arguments(5, 7), arguments(6, 3)):
        assert_same(outcome(run, given), outcome(function, given))


UFUNCS = [name for name in table.FUNCTIONS if isinstance(getattr(np, name, None), np.ufunc)]
UFUNCS.remove("matmul")


@pytest.mark.parametrize(
    "types", ["float64 float64", "float32 int16", "int32 uint8", "uint8 int8", "bool bool"]
)
def test_ufuncs_have_numpys_values_and_types(types):
    given = [numbers(9, n)[:, 0].astype(np.int64).astype(x) for n, x in enumerate(types.split(), 1)]
    calls = []
    for name in UFUNCS:
        ufunc = getattr(np, name)
        is_whole = given[0].dtype.kind != "f" and name in ("power", "reciprocal")
        if not is_whole and _has_loop(ufunc, given[: ufunc.nin]):
            calls.append(f"np.{name}({', '.join('ab'[: ufunc.nin])})")
    function = function_of("a, b", f"return {', '.join(calls)}")
    actual, expected = (outcome(x, given)[0] for x in (plain(wb.kernel(function)), function))
    for call, *pair in zip(calls, actual, expected, strict=True):
        assert_same(*pair, call)


def _has_loop(ufunc, arrays):
    try:
        return bool(ufunc.resolve_dtypes((*(x.dtype for x in arrays), None)))
    except TypeError:
        return False


def test_every_function_and_method_is_tried_here_and_listed_in_the_manual():
    text = "\n".join([*EXPRESSIONS, *STATEMENTS, *BLOCKS])
    assert {*table.FUNCTIONS} - {*UFUNCS} <= {*re.findall(r"np\.([\w.]+)\(", text)}
    assert {*table.METHODS} <= {*re.findall(r"(?<!np)\.(\w+)\(", text)}
    assert table.markdown() in (Path(__file__).parents[3] / "docs/language.md").read_text()


@pytest.mark.parametrize("first", [0, 6, 12])
def test_the_fuzzer_finds_nothing(first):
    assert [array_meaning(seed) for seed in range(first, first + 6)].count("agrees") >= 3
