"""The program of a worker process: it builds candidates, checks them and times them.

A request is the name of a method of `Bench` and its arguments. Whatever a candidate does to this
process, the search loses only that trial.
"""

from __future__ import annotations

import math
import os
import pickle
import socket
import sys
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from workbench.errors import Error
from workbench.ir.program import Kernel
from workbench.runtime.build import build_kernel
from workbench.runtime.cpu import CpuExecutable, compile_kernel
from workbench.runtime.executable import Executable
from workbench.target import Target
from workbench.tuner.measuring import Comparison, Job, Outcome
from workbench.tuner.oracle import Oracle
from workbench.tuner.process import LENGTH, framed

#: The arrays of recent tasks are kept up to this size in all.
CACHE_BYTES = 768 << 20
#: A sample repeats the kernel until it is about this long.
SAMPLE_SECONDS = 1e-3
#: A candidate this many times slower than the best gets one sample, and one that is within
#: `CONTENDER` of it gets them all.
HOPELESS, CONTENDER = 3.0, 1.3
#: What a first call may lose to page faults and to starting threads.
COLD_SECONDS = 0.02
#: Each call of a kernel that works in place feeds the next, and its values soon leave the normal
#: range. So its arrays are restored after at most this many.
IN_PLACE_REPEATS = 16


class Stopwatch:
    """Samples of one built kernel, with as many calls in each as it takes to time them well."""

    def __init__(self, executable: Executable, oracle: Oracle) -> None:
        self._executable = executable
        self._oracle = oracle
        self._timed = executable.timer(oracle.arrays)
        self._repeats = 1

    def sample(self) -> float:
        while True:
            if self._oracle.is_in_place:
                self._oracle.reset()
            repeats = self._repeats
            total = max(self._timed(repeats), 1e-9)
            most = IN_PLACE_REPEATS if self._oracle.is_in_place else 1 << 20
            if total >= SAMPLE_SECONDS / 2 or repeats >= most:
                return total / repeats
            self._repeats = min(math.ceil(repeats * SAMPLE_SECONDS / total), repeats * 64, most)

    def warm_sample(self, last: float) -> float:
        """A sample that the kernel timed just before has no effect on."""
        if last < 0.05:
            self.sample()
        return self.sample()


def _waited_seconds() -> float:
    """How long this process's threads have been ready to run but had no core. Linux only."""
    try:
        files = Path("/proc/self/task").glob("*/schedstat")
        return sum(int(file.read_text().split()[1]) for file in files) / 1e9
    except (OSError, ValueError, IndexError):
        return 0.0


class Bench:
    def __init__(self, ask_for_time: Callable[[], None]) -> None:
        self._oracles: dict[str, Oracle] = {}
        self._ask_for_time = ask_for_time

    def build(self, kernel: Kernel, target: Target) -> tuple[Any, float]:
        """Compiled code in a form that another worker can load, and the seconds that it took."""
        start = time.perf_counter()
        built: Any
        if target.kind == "cpu":
            built = compile_kernel(kernel, target)
        else:
            executable = build_kernel(kernel, target, use_cache=False)
            try:
                built = pickle.dumps(executable)
            except (pickle.PicklingError, TypeError, AttributeError, ValueError):
                built = None  # The worker that times it builds it again.
        return built, time.perf_counter() - start

    def prepare(self, job: Job) -> None:
        """Make `job` the one that candidates belong to."""
        oracle = self._oracles.pop(job.key, None) or Oracle(job.kernel, job.inputs, job.target)
        while self._oracles and sum(x.bytes for x in self._oracles.values()) > CACHE_BYTES:
            del self._oracles[next(iter(self._oracles))]
        self._oracle = self._oracles[job.key] = oracle
        self._target, self._is_checked = job.target, job.is_checked

    def _load(self, kernel: Kernel, built: Any) -> Executable:
        if self._target.kind == "cpu":
            return CpuExecutable(kernel, self._target, compiled=built)
        return build_kernel(kernel, self._target) if built is None else pickle.loads(built)

    def _first_run(self, executable: Executable) -> Outcome:
        """Run once on poisoned outputs and check them. An estimate is final at this point."""
        oracle = self._oracle
        oracle.reset()
        arrays = executable.checked(oracle.arrays)
        if self._is_checked:
            start = time.perf_counter()
            executable.run(arrays)
            seconds = time.perf_counter() - start
            self._ask_for_time()
            if problem := oracle.mismatch():
                return Outcome(failure="wrong_result", message=problem)
        if getattr(executable, "is_estimate", False):
            oracle.reset()
            seconds = float(executable.estimate(arrays))  # type: ignore[attr-defined]
        return Outcome((max(seconds, 1e-9),))

    def trial(self, kernel: Kernel, built: Any, best: float) -> Outcome:
        executable = self._load(kernel, built)
        first = self._first_run(executable)
        if first.failure or getattr(executable, "is_estimate", False):
            return first
        if self._target.kind == "cpu" and first.seconds > min(HOPELESS * best + COLD_SECONDS, 1.0):
            return first
        watch = Stopwatch(executable, self._oracle)
        samples = [watch.sample()]
        if samples[0] <= HOPELESS * best and samples[0] < 0.25:
            samples.append(watch.sample())
            count = min(max(int(0.02 / samples[0]), 3), 9)
            while len(samples) < count and min(samples) < CONTENDER * best:
                samples.append(watch.sample())
        return Outcome(tuple(samples))

    def compare(self, entries: Sequence[tuple[Kernel, Any]], seconds: float) -> Comparison:
        executables = [self._load(kernel, built) for kernel, built in entries]
        outcomes = [self._first_run(executable) for executable in executables]
        right = [n for n, outcome in enumerate(outcomes) if not outcome.failure]
        if not right or getattr(executables[0], "is_estimate", False):
            return Comparison(outcomes)
        watches = {n: Stopwatch(executables[n], self._oracle) for n in right}
        start, waited = time.perf_counter(), _waited_seconds()
        samples = {n: [watch.warm_sample(outcomes[n].seconds)] for n, watch in watches.items()}
        for turn in range(1, 31):
            spent = time.perf_counter() - start
            if spent > seconds * (1 if turn >= 3 else 3):
                break
            fastest = min(min(each) for each in samples.values())
            for n in right if turn % 2 == 0 else reversed(right):
                if turn < 3 or min(samples[n]) < HOPELESS * fastest:
                    samples[n].append(watches[n].warm_sample(samples[n][-1]))
            self._ask_for_time()
        for n in right:
            outcomes[n] = Outcome(tuple(samples[n]))
        spent = (time.perf_counter() - start) * self._target.threads
        return Comparison(outcomes, max(_waited_seconds() - waited, 0.0) / spent)


def _follow(parent: int) -> None:
    """End when the parent does, even in the middle of a candidate that never returns."""
    while os.getppid() == parent:
        time.sleep(0.1)
    os._exit(1)


def main(descriptor: int, parent: int) -> None:
    threading.Thread(target=_follow, args=(parent,), daemon=True).start()
    channel = socket.socket(fileno=descriptor)
    channel.setblocking(True)
    reader = channel.makefile("rb")
    bench = Bench(lambda: channel.sendall(framed(("working", None))))
    while len(header := reader.read(LENGTH.size)) == LENGTH.size:
        body = reader.read(*LENGTH.unpack(header))
        try:
            method, arguments = pickle.loads(body)
            reply = "done", getattr(bench, method)(*arguments)
        except Exception as error:  # A bug that one candidate brings out costs only that trial.
            kind = "" if isinstance(error, Error) else f"{type(error).__name__}: "
            reply = "error", f"{kind}{error}"
        channel.sendall(framed(reply))
    os._exit(0)


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]))
