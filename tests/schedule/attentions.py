"""Attention as people write it, for N queries and M keys."""

import re

import numpy as np

import workbench as wb
from tests.support import run_as_python

HEAD = (
    "def f(Q: f32[2, N, 5], K: f32[2, M, 5], V: f32[2, M, 3], bias: f32[N, M], "
    "keep: boolean[N, M], Y: f32[2, N, 3]):"
)

ROW_BY_ROW = """
    for h, i in grid(2, N):
        S: f32[M]
        E: f32[M]
        for j in range(M):
            S[j] = 0.0
            for k in range(5):
                S[j] += Q[h, i, k] * K[h, j, k]
            # mask
        top = -inf
        for j in range(M):
            top = max(top, S[j])
        total = 0.0
        for j in range(M):
            E[j] = exp((S[j] - top) * 0.5)
            total += E[j]
        for d in range(3):
            mixed = 0.0
            for j in range(M):
                mixed += E[j] * V[h, j, d]
            Y[h, i, d] = mixed / total
"""
STAGES = """
    S: f32[2, N, M]
    P: f32[2, N, M]
    top: f32[2, N]
    total: f32[2, N]
    for h, i, j in grid(2, N, M):
        S[h, i, j] = 0.0
        for k in range(5):
            S[h, i, j] += Q[h, i, k] * K[h, j, k]
    for h, i, j in grid(2, N, M):
        S[h, i, j] = S[h, i, j] / 2.0  # mask
    for h, i in grid(2, N):
        top[h, i] = -inf
        for j in range(M):
            top[h, i] = max(top[h, i], S[h, i, j])
    for h, i in grid(2, N):
        total[h, i] = 0.0
        for j in range(M):
            total[h, i] += exp(S[h, i, j] - top[h, i])
    for h, i, j in grid(2, N, M):
        P[h, i, j] = exp(S[h, i, j] - top[h, i]) / total[h, i]
    for h, i, d in grid(2, N, 3):
        Y[h, i, d] = 0.0
        for j in range(M):
            Y[h, i, d] += P[h, i, j] * V[h, j, d]
"""
IN_PLACE = """
    S: f32[M]
    for h, i in grid(2, N):
        top = -inf
        for j in range(M):
            if True:
                score = 0.0
                for k in range(5):
                    score += Q[h, i, k] * 0.25 * K[h, j, k]
                S[j] = score
                top = max(top, score)
        total = 0.0
        for j in range(M):
            if True:
                S[j] = exp(S[j] - top)
                total += S[j]
        for d in range(3):
            Y[h, i, d] = 0.0
        for j in range(M):
            if True:
                p = S[j] / total
                for d in range(3):
                    Y[h, i, d] += p * V[h, j, d]
"""
SKIPS_BY_DATA = IN_PLACE.replace("    S: f32[M]\n", "").replace(
    "        top = -inf", "        S: f32[M]\n        top = -inf"
)
MASK = "# mask"

WRITTEN = {
    "row by row": ROW_BY_ROW,
    "in stages": STAGES,
    "in place": IN_PLACE,
    "additive mask": ROW_BY_ROW.replace(MASK, "S[j] += bias[i, j]"),
    "additive mask in stages": STAGES.replace(MASK, "+ bias[i, j]"),
    "boolean mask": ROW_BY_ROW.replace(MASK, "if not keep[i, j]:\n                S[j] = -inf"),
    "boolean mask in stages": STAGES.replace(MASK, "if keep[i, j] else -inf"),
    "keys skipped by data": SKIPS_BY_DATA.replace("if True", "if keep[i, j]"),
    "causal by -inf": ROW_BY_ROW.replace(MASK, "if j > i:\n                S[j] = -inf"),
    "causal by a sum": STAGES.replace(MASK, "+ bias[i, j] + (0.0 if j <= i else -inf)"),
    "causal by a triangle": STAGES.replace(MASK, "if f32(1.0 if j <= i else 0.0) != 0 else -inf"),
    "causal by range": IN_PLACE.replace("range(M)", "range(min(i + 1, M))"),
    "causal with empty rows": IN_PLACE.replace("if True", "if j < i - 2"),
    "causal with masked rows": STAGES.replace(MASK, "if j < i - 2 else -inf"),
    "a window": IN_PLACE.replace("if True", "if i - 4 < j <= i"),
    "a finite floor": STAGES.replace(MASK, "+ bias[i, j]").replace("] = -inf", "] = -1e30"),
    "a safe maximum": ROW_BY_ROW.replace(MASK, "S[j] += bias[i, j]")
    .replace(
        "        total = 0.0", "        if top == -inf:\n            top = 0.0\n        total = 0.0"
    )
    .replace("mixed / total", "mixed / total if total > 0 else 0.0"),
    "a maximum by if": ROW_BY_ROW.replace(
        "top = max(top, S[j])", "if S[j] > top:\n                top = S[j]"
    ),
    "from the first key": ROW_BY_ROW.replace(
        "top = -inf\n        for j in range(M)", "top = S[0]\n        for j in range(1, M)"
    ),
    "not normalised": ROW_BY_ROW.replace(MASK, "S[j] += bias[i, j]").replace(" / total", ""),
    "log-sum-exp": ROW_BY_ROW.replace(MASK, "S[j] += bias[i, j]").replace(
        "mixed / total", "top + log(total)"
    ),
    "with dropout": ROW_BY_ROW.replace("+= E[j] * V", "+= (E[j] if keep[i, j] else 0.0) * V"),
}


def attention(body, **sizes):
    return wb.parse(f'N, M = wb.sizes("N M")\n{HEAD}{body}').kernels[0].specialize(**sizes)


def arrays_for(rows, keys, seed=0):
    """Some rows are wholly masked, and others in their first or last blocks."""
    rng = np.random.default_rng(seed)
    shapes = (2, rows, 5), (2, keys, 5), (2, keys, 3), (rows, keys)
    *operands, bias = (rng.normal(0, 2, shape).astype(np.float32) for shape in shapes)
    keep = rng.random((rows, keys)) < 0.7
    keep[1:2] = keep[2:3, :9] = keep[3:4, 4:] = False
    bias[~keep] = -np.inf
    return [*operands, bias, keep, np.full((2, rows, 3), 7, np.float32)]


def expected_of(body, arrays):
    sizes = dict(zip("NM", arrays[3].shape, strict=True))
    copies = [each.copy() for each in arrays]
    run_as_python(HEAD + body, copies, sizes)
    return copies[-1]


#: Patterns, and what may stand in the place of one of their matches.
SLIPS = {
    r"range\(M\)": ["range(i + 1)", "range(1, M)", "range(M - 1)", "range(i, M)", "range(0, M, 2)"],
    r"range\(3\)": ["range(2)", "range(1, 3)"],
    r"(?<=[\[ ])[ij](?=[,\]])": ["0", "i", "j", "M - 1 - j"],
    r"-inf": ["0.0", "-1e30", "bias[i, 0]"],
    r"= 0\.0": ["= 1.0", "= Q[h, i, 0]"],
    r" [+*/]=? ": [" = ", " += ", " -= ", " * ", " / ", " - "],
    r"\btop\b(?!:)": ["total", "(top + 1.0)"],
    r"\btotal\b(?!:)": ["top", "(total + 1.0)"],
    r"(?<=if )True|keep\[i, j\]|j [<>]=? i": [
        "j < i",
        "j >= i",
        "keep[j, i]",
        "j != i",
        "j % 2 == 0",
    ],
    r"V\[h, j, d\]": ["V[h, i, d]", "(V[h, j, d] + Q[h, j, 0])", "V[h, j, d] * Q[h, i, d]"],
}


def mutated(rng):
    """One of `WRITTEN`, with a slip or two, made in one place or in all."""
    body = rng.choice(list(WRITTEN.values()))
    for pattern in rng.sample(list(SLIPS), rng.randint(1, 2)):
        new = rng.choice(SLIPS[pattern])
        if rng.random() < 0.3:
            body = re.sub(pattern, new, body)
        elif matches := list(re.finditer(pattern, body)):
            start, end = rng.choice(matches).span()
            body = body[:start] + new + body[end:]
    return body
