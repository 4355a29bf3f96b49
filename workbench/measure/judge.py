"""Whether a kernel leaves in its arguments what the unscheduled loops leave there.

Each element has a tolerance of its own, which starts as a share of its size. Where terms cancel,
that is too little. So before an element is called wrong, the plain loops run again on inputs
nudged by about the tolerance, and once in `f64`: what moves there, rounding may move too.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Literal

import numpy as np

from workbench.errors import BoundsError, Error
from workbench.ir.dtypes import DType, f64, float_limits, is_float_array
from workbench.ir.expr import Call, Const, walk
from workbench.ir.program import Kernel
from workbench.measure.references import JITTERS, Array, jittered, quickened, tamings, widened
from workbench.measure.worker import still_working

#: Runs a kernel on one array for each of its parameters.
Run = Callable[[Sequence[Array]], object]

#: A candidate may be this many times further from the exact result than the plain loops are.
ROUNDING_FACTOR = 4.0
#: An element that is small by chance borrows the tolerance of the smallest hundredth of the others,
#: unless that is over so many times its own, by the bytes of the coarsest float. That saves probes.
BORROWING = {2: 1, 4: 100, 8: 10_000}
#: The probes, or runs on nudged inputs, that it takes to call an element wrong, and to try `f64`.
PROBES, PROBES_BEFORE_EXACT = 10, 3
#: The bytes before and after each argument that must stay as they are, and what they hold.
MARGIN, MARGIN_BYTE = 128, 0xA5


class _Tolerance:
    """What is known of one output: its expected values, and how far rounding may move each."""

    def __init__(self, expected: Array, working: DType) -> None:
        self.expected = expected
        self._share, self._borrowing = working.tolerance, BORROWING[working.bytes]
        self._type = np.result_type(expected.dtype, np.float32)
        #: The furthest that each element has moved in a probe.
        self.moved: Array | float = 0.0
        self.exact: Array | None = None
        self._allowed: Array | None = None

    def _distance(self, one: Array, other: Array) -> Array:
        return np.asarray(np.abs(np.subtract(one, other, dtype=self._type)))

    def observe(self, probed: Array) -> None:
        self.moved = np.fmax(self.moved, _finite(self._distance(probed, self.expected)))
        self._allowed = None

    def observe_exact(self, exact: Array) -> None:
        self.exact, self._allowed = exact, None

    def _allowance(self) -> Array:
        own = _finite(np.abs(self.expected, dtype=self._type)) * self._share + 2 * self.moved
        low = _quantile(own, 0.01)
        allowed = np.where(own * self._borrowing >= low, np.maximum(own, low), own)
        allowed += 2 * float(float_limits(self.expected.dtype).smallest_subnormal)
        if self.exact is not None:
            # A long sum in a narrow type is itself far from exact.
            error = _finite(self._distance(self.expected, self.exact))
            allowed = allowed * (1 + ROUNDING_FACTOR * _quantile(error / allowed, 0.99, "higher"))
        return np.asarray(allowed)

    def wrong(self, got: Array) -> Array:
        wrong = np.asarray(got != self.expected)
        if not wrong.any():
            return wrong
        if not is_float_array(self.expected):
            # An integer that is made from floats may fall on the other side of a tie.
            is_near = (self.moved > 0) & (self._distance(got, self.expected) <= self.moved)
            return np.asarray(wrong & ~is_near)
        if self._allowed is None:
            self._allowed = self._allowance()
        for reference in (self.expected, self.exact):
            if reference is not None and wrong.any():
                wrong &= ~(self._distance(got, reference) <= self._allowed)
        return wrong & ~(np.isnan(got) & np.isnan(self.expected)) if wrong.any() else wrong


class Judge:
    """Arrays for a kernel, and what its unscheduled loops make of them.

    `examples` are random arrays, which are tamed until the results mean something. `given` has the
    user's array for a parameter, or None. Each reference is built by `build`. `rounds_as` is a
    float whose rounding is allowed for, though the kernel does not compute in it.
    """

    def __init__(
        self,
        kernel: Kernel,
        build: Callable[[Kernel], Run],
        examples: Sequence[Array],
        given: Sequence[Array | None] = (),
        rounds_as: DType | None = None,
    ) -> None:
        self.kernel, self._build = kernel, build
        self._outputs = [n for n, param in enumerate(kernel.params) if param in kernel.outputs]
        updated = [n for n in self._outputs if _is_read_first(kernel, n)]
        self.is_in_place = bool(updated)
        # A pure output keeps its random contents, which show any element left unwritten.
        self._given = {
            n: array
            for n, array in enumerate(given)
            if array is not None and (n in updated or n not in self._outputs)
        }
        self._examples = [self._given.get(n, array) for n, array in enumerate(examples)]
        nodes = [x for b in kernel.blocks for part in (b.value, b.condition) for x in walk(part)]
        computed = [x.dtype for x in nodes if isinstance(x, Call) and x.dtype.is_float]
        computed += [rounds_as] if rounds_as else []
        self._coarser: dict[DType, Judge] = {}
        self._working = max(computed, key=lambda dtype: dtype.tolerance, default=None)
        self._share = (self._working or f64).tolerance
        self._has_infinity = any(isinstance(x, Const) and math.isinf(x.value) for x in nodes)
        #: Why a verdict of "right" says little, if it does.
        self.caveat = ""
        self._tamings = list(range(len(list(tamings(kernel)))))
        self._choose_inputs()
        self._allocate()

    def coarsened(self, rounds_as: DType) -> Judge:
        """A judge of the same inputs, for a schedule that was allowed to keep fewer digits."""
        if rounds_as not in self._coarser:
            given = [self._given.get(n) for n in range(len(self._examples))]
            judge = Judge(self.kernel, self._build, self._examples, given, rounds_as)
            self._coarser[rounds_as] = judge
        return self._coarser[rounds_as]

    def __getstate__(self) -> dict[str, object]:
        return {
            key: value for key, value in vars(self).items() if key not in ("arrays", "_margins")
        }

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state)
        self._allocate()

    def _allocate(self) -> None:
        #: What candidates run on. Each starts on a cache line.
        self.arrays: list[Array] = []
        self._margins: list[tuple[Array, Array]] = []
        for initial in self._initial:
            raw = np.empty(initial.nbytes + 3 * MARGIN, np.uint8)
            start = MARGIN + -raw.ctypes.data % 64
            end = start + initial.nbytes
            self.arrays.append(raw[start:end].view(initial.dtype).reshape(initial.shape))
            self._margins.append((raw[:start], raw[end:]))
        self._restore_all()

    @property
    def bytes(self) -> int:
        """About how much memory it holds."""
        return sum(x.nbytes * (5 if n in self._outputs else 2) for n, x in enumerate(self.arrays))

    def restore(self) -> None:
        """Undo a run of a kernel that is known to be right."""
        for n in self._outputs:
            self.arrays[n][...] = self._initial[n]

    def _restore_all(self) -> None:
        for array, initial, margins in zip(self.arrays, self._initial, self._margins, strict=True):
            array[...] = initial
            margins[0][:] = margins[1][:] = MARGIN_BYTE
        self._is_spoilt = False

    def _results(self, kernel: Kernel, arrays: Sequence[Array]) -> list[Array]:
        """Run a reference. Its inputs are shared, and its outputs are copies."""
        still_working()
        results = [x.copy() if n in self._outputs else x for n, x in enumerate(arrays)]
        self._build(quickened(kernel))(results)
        return results

    def _choose_inputs(self, at_least: float = -1.0) -> bool:
        """Take the next taming whose results are numbers, else the best that passes `at_least`."""
        best, problem = None, None
        own = [n for n in range(len(self._examples)) if n not in self._given]
        is_free = any(self.kernel.params[n] in x.reads for x in self.kernel.blocks for n in own)
        while self._tamings and at_least < 1:
            changes = list(tamings(self.kernel))[self._tamings.pop(0)]
            self._tamings = self._tamings if is_free else []
            arrays = [x.copy() if changes and n in own else x for n, x in enumerate(self._examples)]
            for change in changes:
                for n in own:
                    change(arrays[n])
            try:
                results = self._results(self.kernel, arrays)
            except BoundsError as error:
                problem = problem or error
                continue
            if (share := self._share_of_numbers(arrays, results)) > at_least:
                best, at_least = (arrays, results), share
        if best is None:
            if problem and at_least < 0:
                raise problem
            return False
        self._initial, self._probes = best[0], 0
        self._tolerances = {n: _Tolerance(best[1][n], self._working or f64) for n in self._outputs}
        if at_least < 0.5:
            self._doubt("most of its results are NaN or infinite")
        return True

    def _doubt(self, reason: str) -> None:
        inputs = "these inputs" if self._given else "all made-up inputs"
        self.caveat = f"The check of {self.kernel.name} says little: on {inputs}, {reason}."

    def _share_of_numbers(self, before: Sequence[Array], after: Sequence[Array]) -> float:
        """Of the elements that a run wrote, those that are not NaN and did not overflow."""
        shares = [1.0]
        for n in self._outputs:
            bad = np.isnan(after[n]) if self._has_infinity else ~np.isfinite(after[n])
            if bad.any():
                shares.append(1 - bad.sum() / (bad | (after[n] != before[n])).sum())
        return min(shares)

    def _probe(self) -> None:
        """Run on nudged inputs. The second probe mirrors the first, so that one tips any tie."""
        assert self._working is not None
        rng = np.random.default_rng(max(self._probes, 1))
        size = self._share * (-1 if self._probes == 1 else 1)

        def nudged(array: Array) -> Array:
            if not is_float_array(array):
                return array
            noise = rng.random(array.shape, np.float32) - np.float32(0.5)
            return np.asarray(array + _finite(array) * (noise * size), array.dtype, order="C")

        arrays = [nudged(array) for array in (*self._initial, np.ones(JITTERS))]
        self._probes += 1
        results = self._results(jittered(self.kernel, self._working), arrays)
        for n, tolerance in self._tolerances.items():
            tolerance.observe(results[n])

    def _run_exactly(self) -> None:
        arrays = [x.astype(np.float64) if is_float_array(x) else x for x in self._initial]
        results = self._results(widened(self.kernel), arrays)
        for n, tolerance in self._tolerances.items():
            tolerance.observe_exact(results[n])

    def _is_chaotic(self) -> bool:
        """Whether a nudge of the inputs changes most of some output by far more."""
        floats = (x for x in self._tolerances.values() if is_float_array(x.expected))
        return any(_quantile(x.moved / np.abs(x.expected), 0.5) > self._share**0.5 for x in floats)

    def mismatch(self, run: Run) -> str:
        """Have `run` work on the restored `arrays`. Gives its first fault in words, or ""."""
        self._restore_all() if self._is_spoilt else self.restore()
        self._is_spoilt = True
        run(self.arrays)
        still_working()
        with np.errstate(all="ignore"):
            fault = self._stray_write() or self._wrong_element()
            while self._working and self._probes < PROBES and fault and not self._stray_write():
                try:
                    self._probe()
                    if self._probes == PROBES_BEFORE_EXACT and self._working.bits < 64:
                        self._run_exactly()
                except Error:  # A nudge took a computed index out of its range.
                    continue
                if self._probes == 1 and self._is_chaotic():
                    if self._choose_inputs(at_least=0.99):
                        return self.mismatch(run)
                    self._doubt("rounding alone changes most of its results")
                fault = self._wrong_element()
        self._is_spoilt = bool(fault)
        return fault

    def _stray_write(self) -> str:
        for n, param in enumerate(self.kernel.params):
            if any((margin != MARGIN_BYTE).any() for margin in self._margins[n]):
                return f"it writes outside the bounds of {param.name}"
            if n not in self._outputs:
                bits = f"u{param.dtype.bytes}"
                changed = np.asarray(self.arrays[n].view(bits) != self._initial[n].view(bits))
                if changed.any():
                    return self._described(n, changed, self._initial[n], "leaves it at")
        return ""

    def _wrong_element(self) -> str:
        for n, tolerance in self._tolerances.items():
            if (wrong := tolerance.wrong(self.arrays[n])).any():
                return self._described(n, wrong, tolerance.expected, "gives")
        return ""

    def _described(self, n: int, wrong: Array, expected: Array, verb: str) -> str:
        place = np.unravel_index(int(wrong.argmax()), wrong.shape)
        return (
            f"{self.kernel.params[n].name}[{', '.join(map(str, place)) or '()'}] is "
            f"{self.arrays[n][place]!s}, and the unscheduled kernel {verb} "
            f"{expected[place]!s} ({int(wrong.sum())} of {wrong.size} elements differ)"
        )


def _is_read_first(kernel: Kernel, position: int) -> bool:
    param = kernel.params[position]
    first = next(block for block in kernel.blocks if param in (block.buffer, *block.reads))
    return param in first.reads


def _finite(array: Array) -> Array:
    is_finite = np.isfinite(array)
    return array if is_finite.all() else np.where(is_finite, array, 0)


def _quantile(array: Array, share: float, side: Literal["lower", "higher"] = "lower") -> float:
    """Of the positive numbers in a sample of the array."""
    sample = np.ravel(array)[:: np.size(array) // 16384 | 1]
    sample = sample[np.isfinite(sample) & (sample > 0)]
    return float(np.quantile(sample, share, method=side)) if sample.size else 0.0
