"""Plain numpy functions under `@wb.kernel`, untuned: our speed over the faster of numpy and numba.

    python benchmarks/numpy_functions.py [--only wave life]

numba compiles each function as it stands, serial and with `parallel=True`; where it refuses one,
numpy is the peer. A first call starts from an empty cache, after both compilers have built a small
function, and is held against numba's serial build. Arguments are restored outside the clock, and
every result is checked against numpy's. All use a thread for each CPU that `taskset` leaves.
"""

import argparse
import os
import statistics
import tempfile
import time
import warnings
from functools import partial
from types import FunctionType

import fair
import numba
import numpy as np
from numpy_rows import CASES

import workbench as wb


def with_numba(function, parallel):
    """The function and the helpers that it calls, each under `njit`."""
    scope = dict(function.__globals__)
    for name in function.__code__.co_names:
        if isinstance(scope.get(name), FunctionType):
            scope[name] = with_numba(scope[name], parallel)
    return numba.njit(FunctionType(function.__code__, scope), parallel=parallel)


def call(function, arguments):
    """The seconds that a call takes, and all that it gives or changes."""
    own = [each.copy() if isinstance(each, np.ndarray) else each for each in arguments]
    start = time.perf_counter()
    result = function(*own)
    seconds = time.perf_counter() - start
    results = () if result is None else result if isinstance(result, tuple) else (result,)
    return seconds, [*results, *own]


def turn(function, arguments):
    deadline, samples = time.perf_counter() + 0.06, []
    while not samples or time.perf_counter() < deadline:
        samples.append(call(function, arguments)[0])
    return statistics.median(samples)


def measured(function, arguments, threads):
    """The seconds of each contender's first call, and of a later one."""
    contenders = {
        "numpy": function,
        "ours": wb.kernel(function),
        "numba": with_numba(function, False),
        "parallel": with_numba(function, True),
    }
    expected, first = call(function, arguments)[1], {}
    for name, each in list(contenders.items()):
        try:
            first[name], found = call(each, arguments)
        except (numba.NumbaError, AssertionError):  # Its parallel code asserts equal shapes.
            if name in ("numpy", "ours"):
                raise
            del contenders[name]
            continue
        for actual, wanted in zip(found, expected, strict=True):
            fair.assert_agrees(np.asarray(actual), np.asarray(wanted))
    timers = {name: partial(turn, each, arguments) for name, each in contenders.items()}
    return first, fair.in_turns(timers, threads, 3)


def warm(x):
    return x @ x + 1


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", default=list(CASES), choices=list(CASES))
    options, threads = parser.parse_args(), wb.Target().threads
    numba.set_num_threads(threads)
    warnings.simplefilter("ignore", numba.NumbaWarning)
    print(fair.machine())
    measured(warm, [np.eye(3)], threads)
    print("| Function | Ours, ms | Best peer | Speed over it | First call, s | numba's, s |")
    print("|---|---|---|---|---|---|")
    ratios, waits = [], []
    for name in options.only:
        function, make = CASES[name]
        first, times = measured(function, make(), threads)
        ours = times.pop("ours")
        peer = min(times, key=times.get)
        ratios.append(times[peer] / ours)
        waits += [first["ours"] / first["numba"]] if "numba" in first else []
        theirs = f"{first['numba']:.2f}" if "numba" in first else "refused"
        cells = name, f"{ours * 1e3:.2f}", peer, f"{ratios[-1]:.2f}", f"{first['ours']:.2f}", theirs
        print(f"| {' | '.join(cells)} |", flush=True)
    print(f"Speed: geometric mean {statistics.geometric_mean(ratios):.2f}, worst {min(ratios):.2f}")
    if waits:
        print(
            f"First call over numba's: geometric mean {statistics.geometric_mean(waits):.2f}, "
            f"worst {max(waits):.2f}, slower on {sum(x > 1 for x in waits)} of {len(waits)}"
        )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as os.environ["WORKBENCH_CACHE_DIR"]:
        main()
