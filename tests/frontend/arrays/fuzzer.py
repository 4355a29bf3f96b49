"""Draws numpy functions, and compares their results, types and changed arguments with numpy's.

`python -m tests.frontend.arrays.fuzzer 0 1000` runs those seeds, and counts the outcomes.

All numbers stay small and whole, so that no rounding can decide a mask or a branch.
"""

import random
import signal
import sys
import textwrap
import traceback
from collections import Counter

import numpy as np

import workbench as wb
from tests.frontend.arrays.support import assert_same, outcome
from tests.frontend.function_fuzzer import run_cell

#: A length is a size, and what is taken from it. "i" and "n-i" change with a loop.
N, M = ("n", 0), ("m", 0)
ARGUMENTS = {"A": (N, M), "B": (N, M), "S": (N, N), "x": (N,), "y": (M,)}
HEADER = """\
import numpy as np
def scaled(v, by=2):
    return v * by
def bump(v):
    v += 1
def f(A, B, S, x, y, picks, s, steps):
    n, m = A.shape
"""
DTYPES = (np.float64, np.float64, np.float32, np.int32, np.int64, np.int16)
LARGEST, LONGEST_SECONDS = 1 << 14, 60


class Writer:
    def __init__(self, rng):
        self.rng, self.pick = rng, rng.choice
        self.arrays, self.numbers = dict(ARGUMENTS), ["s"]
        #: The variable of the loop over n, if this is inside one.
        self.counter = None
        self.count = 0

    def fresh(self):
        self.count += 1
        return f"v{self.count}"

    def length(self):
        usual = [N, N, M, M, ("n", 1), ("n", 2), ("m", 1), ("m", 2), ("n/2", 0)]
        return self.pick(usual + [("i", 0), ("n-i", 0)] * 2 * bool(self.counter))

    def shape(self):
        return tuple(self.length() for _ in range(self.pick([1, 1, 2, 2, 2])))

    def spelled(self, length):
        size = {"i": self.counter, "n-i": f"n - {self.counter}", "n/2": "n // 2"}
        return f"{size.get(length[0], length[0])}{f' - {length[1]}' * bool(length[1])}"

    def cut(self, have, want):
        """A slice that makes one length of another, if there is one."""
        i = self.counter
        if have == want:
            return self.pick([":", ":", ":", "::-1"])
        if have == N and want[0] in ("i", "n-i", "n/2"):
            options = {
                "i": [f":{i}", f"n - {i}:", f"1:{i} + 1", f"-{i}:"],
                "n-i": [f"{i}:", f":n - {i}", f"n - {i} - 1::-1"],
                "n/2": ["1::2", ":n // 2", "-2::-2"],
            }
            return self.pick(options[want[0]])
        if have[0] == want[0] and have[1] < want[1]:
            first = self.rng.randint(0, want[1] - have[1])
            return f"{first or ''}:{first - want[1] + have[1] or ''}"
        return None

    def position(self, length):
        moving = [self.counter, f"{self.counter} - 1"] * 2 if self.counter and length == N else []
        return self.pick(["0", "-1", "1", *moving])

    def view(self, shape):
        """Part of some variable that has a shape, if one is found."""
        for _ in range(12):
            name = self.pick(sorted(self.arrays))
            have = self.arrays[name]
            if len(have) < len(shape):
                continue
            if len(have) == 2 and self.rng.random() < 0.25:
                name, have = self.pick([f"{name}.T", f"np.transpose({name})"]), have[::-1]
            axes = sorted(self.rng.sample(range(len(have)), len(shape)))
            parts = [self.position(each) for each in have]
            for axis, want in zip(axes, shape, strict=True):
                parts[axis] = self.cut(have[axis], want)
            if None not in parts:
                is_whole = set(parts) == {":"} and self.rng.random() < 0.7
                return name if is_whole else f"{name}[{', '.join(parts)}]"
        return None

    def made(self, shape):
        lengths = f"({', '.join(map(self.spelled, shape))},)"
        options = [f"np.ones({lengths})", f"np.zeros({lengths}, A.dtype)", f"np.full({lengths}, s)"]
        special = "np.arange({})" if len(shape) == 1 else "np.eye({}, {})"
        return self.pick([*options, special.format(*map(self.spelled, shape))])

    def number(self, depth):
        options = [lambda: self.pick(["2", "3", "-1", "1.0", *self.numbers])]
        options += [lambda: self.view(()) or "s"]
        if depth:
            shape, inner = self.shape(), lambda shape: self.array(shape, depth - 1)
            options += [
                lambda: f"{inner(shape)}.{self.pick(['sum', 'max', 'min', 'argmax'])}()",
                lambda: f"np.dot({inner(shape[:1])}, {inner(shape[:1])})",
                lambda: f"{inner(shape)}[{self.mask(shape)}].sum()",
            ]
        return self.pick(options)()

    def mask(self, shape):
        return f"({self.array(shape, 0)} {self.pick(['<', '>=', '!='])} {self.operand(shape, 0)})"

    def operand(self, shape, depth):
        """What broadcasts to a shape."""
        chance = self.rng.random()
        if chance < 0.25:
            return self.number(depth)
        if chance < 0.45 and len(shape) == 2:
            column = f"{self.array(shape[:1], depth)}[{self.pick([':', '...'])}, None]"
            return self.pick([column, self.array(shape[1:], depth)])
        return self.array(shape, depth)

    def array(self, shape, depth):
        if not depth or self.rng.random() < 0.15:
            return self.view(shape) or self.made(shape)
        k, pick = self.length(), self.pick

        def inner(*lengths):
            return self.array(lengths or shape, depth - 1)

        def other():
            return self.operand(shape, depth - 1)

        options = [lambda: f"({inner()} {pick('+-*')} {other()})"] * 5 + [
            lambda: f"({other()} - {inner()})",
            lambda: f"({inner()} {pick(['//', '%'])} 3)",
            lambda: f"np.{pick(['minimum', 'maximum'])}({inner()}, {other()})",
            lambda: f"np.where({self.mask(shape)}, {other()}, {other()})",
            lambda: f"np.clip({inner()}, -2, 4)",
            lambda: f"{pick(['abs', 'np.sign', 'np.flip', 'np.copy', 'scaled'])}({inner()})",
            lambda: f"{inner()}.astype(np.{pick(DTYPES).__name__})",
            lambda: f"np.{pick(['zeros', 'ones'])}_like({inner()})",
            lambda: f"np.cumsum({inner()}, axis={pick([0, -1])})",
            lambda: f"np.roll({inner()}, {pick([1, -1, 2])}, axis={pick([0, -1])})",
            lambda: self.made(shape),
        ]
        if shape[0] == M:
            options += [lambda: f"{inner(N, *shape[1:])}[picks]"] * 2
        if len(shape) == 1:
            word = pick(["sum", "sum", "max", "min", "argmin", "argmax"])
            options += [
                lambda: f"{inner(k, *shape)}.{word}(axis=0)",
                lambda: f"np.{word}({inner(*shape, k)}, -1)",
                lambda: f"({self.mask((k, *shape))}.{pick(['any', 'all'])}(0) * 2)",
                lambda: f"({inner(*shape, k)} @ {inner(k)})",
                lambda: f"np.dot({inner(k)}, {inner(k, *shape)})",
            ]
        else:
            rows, columns = shape
            options += [
                lambda: f"({inner(rows, k)} @ {inner(k, columns)})",
                lambda: f"np.outer({inner(rows)}, {inner(columns)})",
                lambda: f"np.einsum('ki,kj->ij', {inner(k, rows)}, {inner(k, columns)})",
                lambda: f"({inner()} - {inner()}.max(axis={pick([0, 1])}, keepdims=True))",
                lambda: f"np.{pick(['triu', 'tril'])}({inner()}, {pick([0, 1])})",
                lambda: f"{inner(rows)}.reshape(-1, 1) * {inner()}".join("()"),
            ]
        return pick(options)()

    def target(self):
        while not (view := self.view(shape := self.shape())):
            pass
        return view, shape

    def nested(self, header, depth, counter=None, last=()):
        outer = dict(self.arrays), list(self.numbers), self.counter
        self.counter = counter or self.counter
        body = [self.statement(depth - 1) for _ in range(self.pick([1, 2, 2, 3]))]
        self.arrays, self.numbers, self.counter = outer
        return header + "\n" + textwrap.indent("\n".join([*body, *last]), "    ")

    def store(self):
        (view, shape), pick = self.target(), self.pick
        place, mask = view if view.endswith("]") else f"{view}[...]", self.mask(shape)
        return pick(
            [f"{place} {pick(['=', '=', '+=', '-='])} {self.operand(shape, 2)}"] * 6
            + [
                f"{view}[{mask}] {pick(['=', '+='])} {self.number(0)}",
                f"{view}[{mask}] = {self.array(shape, 1)}[{mask}] * 2",
                f"{self.view(()) or 'x[0]'} {pick(['=', '+='])} {self.number(1)}",
                f"x[picks] {pick(['=', '+='])} {self.operand((M,), 1)}",
                f"bump({view})",
            ]
        )

    def naming(self):
        name, chance = self.fresh(), self.rng.random()
        if chance < 0.2:
            # A number that had another type on each path would get the wider.
            name = self.pick([name, *self.numbers[1:]])
            text = f"{name} = np.float64({self.number(2)})"
            self.numbers.append(name)
            return text
        name = self.pick(sorted(self.arrays)) if chance < 0.45 else name
        shape = self.arrays.get(name) or self.shape()
        text = f"{name} = {self.array(shape, self.pick([0, 1, 2]))}"
        self.arrays[name] = shape
        return text

    def statement(self, depth):
        chance, pick = self.rng.random(), self.pick
        if chance < 0.3 and depth:
            test = f"{self.number(1)} > {self.number(0)}"
            if chance < 0.06:
                last = [f"{self.nested('else:', depth)}"] * pick([0, 1])
                return "\n".join([self.nested(f"if {test}:", depth), *last])
            if chance < 0.14 or self.counter:
                last = pick([[], ["A, B = B, A"], ["A, B = B, A"], [f"if {test}: break"]])
                return self.nested(f"for {self.fresh()} in range(steps):", depth, last=last)
            i = self.fresh()
            over = pick(["range(1, n)", "range(1, n - 1)", "range(n - 1, 0, -1)"])
            return self.nested(f"for {i} in {over}:", depth, i)
        if chance < 0.34:
            row, item, name = self.fresh(), self.fresh(), pick(["A", "B"])
            return f"for {row}, {item} in zip({name}, x):\n    {row} += {item}"
        return self.store() if chance < 0.7 else self.naming()


def arguments(rng, dtypes, n, m):
    numbers = np.random.default_rng(rng.getrandbits(32))
    arrays = [
        numbers.integers(-3, 4, [n if each == N else m for each in shape]).astype(dtype)
        for shape, dtype in zip(ARGUMENTS.values(), dtypes, strict=False)
    ]
    return [*arrays, numbers.integers(-n, n, m), dtypes[-1](2), rng.randint(0, 3)]


def function_of(lines):
    text = HEADER + textwrap.indent("\n".join(lines), "    ") + "\n"
    return text, run_cell(text, f"<drawn {hash(text)}>")["f"]


def in_numpy(function, given):
    """The outcome, unless numpy refuses, or some number has grown too large to be exact."""
    try:
        found = outcome(function, given)
    except (ValueError, TypeError, IndexError, OverflowError):
        return None
    values = [*(found[0] or ()), *found[1]]
    return found if all(np.all(np.abs(each) < LARGEST) for each in values) else None


def draw(rng, given):
    """The lines of a function that numpy runs."""
    writer, lines = Writer(rng), []
    for _ in range(rng.randint(2, 6)):
        before = dict(writer.arrays), list(writer.numbers)
        line = writer.statement(2)
        every = f"return {', '.join([*writer.arrays, *writer.numbers])}"
        if in_numpy(function_of([*lines, line, every])[1], given):
            lines.append(line)
        else:
            writer.arrays, writer.numbers = before
    own = [name for name in writer.arrays if name not in ARGUMENTS or rng.random() < 0.3]
    results = [*own[-3:], *writer.numbers[-1:], writer.array(writer.shape(), 2)]
    return [*lines, f"return {', '.join(results)},"]


def array_meaning(seed):
    """Gives "agrees", or why there was nothing to compare."""
    rng = random.Random(seed)
    first = rng.choice(DTYPES)
    dtypes = [first, first, *(rng.choice([first, first, *DTYPES]) for _ in range(3))]
    dtypes.append(rng.choice([int, float, first]))
    sizes = [(rng.randint(4, 9), rng.randint(4, 9)), (rng.randint(1, 21), rng.randint(1, 21))]
    calls = [arguments(rng, dtypes, *each) for each in sizes]
    text, function = function_of(draw(rng, calls[0]))
    kernel, note = wb.kernel(function), f"seed {seed}, sizes {sizes}, types {dtypes}\n{text}"
    found = "numpy refuses"
    for given in calls:
        if expected := in_numpy(function, given):
            try:
                typed = kernel.for_arguments(*given)
                actual = outcome(kernel if seed % 3 == 0 else wb.build(typed), given)
            except wb.ParseError as error:
                return f"refused: {error.reason}"
            except Exception as error:
                if "numpy does not store" in str(error):
                    return "refused: a branch that numpy would refuse, had it been taken"
                error.add_note(note)
                raise
            assert_same(actual, expected, note)
            assert wb.parse(typed.script()) == typed, note
            found = "agrees"
    return found


def give_up(*_):
    raise TimeoutError


if __name__ == "__main__":
    counts = Counter()
    signal.signal(signal.SIGALRM, give_up)
    for seed in range(*map(int, sys.argv[1:])):
        try:
            signal.alarm(LONGEST_SECONDS)
            counts[found := array_meaning(seed)] += 1
            print(seed, found[:90], flush=True)
        except Exception:
            counts["FAILED"] += 1
            print(seed, "FAILED", traceback.format_exc(-4), flush=True)
    print(*counts.most_common(), sep="\n")
