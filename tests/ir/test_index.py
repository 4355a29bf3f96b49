"""The index normal form and what is proved about it, against plain integers at every point."""

import itertools
from random import Random

import pytest

from workbench.ir.guards import greatest, least, tidy
from workbench.ir.index import Index, Var
from workbench.ir.solve import determined

VARIABLES = (Var("a", 5), Var("b", 4), Var("c", 3, -1))
POINTS = [
    dict(zip(VARIABLES, values, strict=True))
    for values in itertools.product(*(range(v.low, v.high + 1) for v in VARIABLES))
]


def formula(rng, depth=3):
    if depth == 0:
        return rng.choice("abc")
    inner, number = formula(rng, depth - 1), rng.choice((2, 3, 4, 4, 6, 8, 12, -2))
    other = formula(rng, rng.randrange(depth))
    forms = [f"{inner} // {number}", f"{inner} % {number}", f"{inner} * {number} + {other}"]
    return f"({rng.choice([*forms, f'{inner} - {other}', f'{inner} + {number}'])})"


def as_index(text):
    return eval(text, {v.name: Index.of(v) for v in VARIABLES})


def values_of(text):
    code = compile(text, "<formula>", "eval")
    return [eval(code, {v.name: value for v, value in point.items()}) for point in POINTS]


@pytest.mark.parametrize("seed", range(2))
def test_forms_guards_and_bounds_are_sound(seed):
    rng = Random(seed)
    for _ in range(400):
        texts = [formula(rng), formula(rng, 2), formula(rng, 2), formula(rng, 1)]
        first, second, *guards = map(as_index, texts)
        values = [values_of(text) for text in texts]
        assert [first.evaluate(point) for point in POINTS] == values[0], texts
        assert first.low <= min(values[0]) and max(values[0]) <= first.high, texts

        facts = tidy(guards)
        inside = [n for n in range(len(POINTS)) if values[2][n] >= 0 and values[3][n] >= 0]
        kept = [n for n, x in enumerate(POINTS) if all(fact.evaluate(x) >= 0 for fact in facts)]
        assert kept == inside, texts
        low, high = least(first, facts), greatest(first, facts)
        assert all(low <= values[0][n] <= high for n in inside), texts

        decided, seen = determined([first, second], facts=facts), {}
        for n in inside:
            known = seen.setdefault((values[0][n], values[1][n]), POINTS[n])
            assert all(known[v] == POINTS[n][v] for v in decided), texts
