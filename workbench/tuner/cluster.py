"""Measuring on a Dask cluster.

Each machine gets a few candidates at a time. There a `LocalRunner` builds and times them in
processes of its own, so a candidate that crashes does not take the Dask worker with it.
"""

from __future__ import annotations

import fcntl
import itertools
import os
import socket
import tempfile
import time
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from workbench.analysis.intrinsics import Intrinsic, declared, knowing
from workbench.errors import ArgumentError, RunError
from workbench.ir.program import Kernel
from workbench.target import Target, available_threads
from workbench.tuner.keys import target_key
from workbench.tuner.local import LocalRunner
from workbench.tuner.measuring import (
    Checkpoint,
    Interrupted,
    Job,
    Outcome,
    UnmeasurableError,
)
from workbench.version import __version__

#: The candidates that one machine gets at a time.
CHUNK = 4
#: Work that has been lost with this many workers counts as failed.
MAX_LOSSES = 4
#: How long a search waits for a worker when none is left.
WAIT_SECONDS = 60.0
#: How often the list of workers is read again.
SURVEY_SECONDS = 0.5


class _Remote:
    """What a Dask worker holds for one search."""

    def __init__(self) -> None:
        self.is_released = False
        self.is_running = False
        self.runner = LocalRunner(self.checkpoint)

    def checkpoint(self) -> None:
        if self.is_released:
            raise Interrupted

    @contextmanager
    def whole_machine(self) -> Iterator[None]:
        """Keep other workers on this machine from building or timing. A dead one holds no lock."""
        path = Path(tempfile.gettempdir(), f"loop-workbench-timing-{os.getuid()}.lock")
        descriptor = os.open(path, os.O_CREAT | os.O_RDONLY | os.O_NOFOLLOW, 0o600)
        try:
            while True:
                self.checkpoint()
                with suppress(BlockingIOError):
                    fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    break
                time.sleep(0.02)
            yield
        finally:
            os.close(descriptor)


_remotes: dict[str, _Remote] = {}


def _describe(target: Target) -> tuple[str, str]:
    """On a worker: its machine's name, and what it would file a time for the target under."""
    if target.kind == "cpu" and not target.runs_here:
        return socket.gethostname(), f"a CPU without {target.arch}"
    if target.kind == "cpu" and available_threads() < target.threads:
        return socket.gethostname(), f"only {available_threads()} CPUs"
    return socket.gethostname(), f"{target_key(target)} (release {__version__})"


def _serve(search: str, method: str, job: Job, kernels: list[Kernel], number: float) -> Any:
    """On a worker: one call of its runner. Gives None if the search ended meanwhile."""
    remote = _remotes.setdefault(search, _Remote())
    remote.is_running = True
    try:
        with remote.whole_machine():
            if method == "compare":
                return remote.runner.compare(job, kernels, number)
            return [outcome for _, outcome in remote.runner.measure(job, kernels, number)]
    except Interrupted:
        return None
    except UnmeasurableError as error:
        return str(error)
    finally:
        remote.is_running = False
        if remote.is_released:
            remote.runner.close()


def _release(search: str) -> None:
    if remote := _remotes.pop(search, None):
        remote.is_released = True
        if not remote.is_running:
            remote.runner.close()


@dataclass
class _Parcel:
    positions: list[int]
    kernels: list[Kernel]
    losses: int = 0
    address: str = ""
    future: Any = None


class ClusterRunner:
    def __init__(
        self, client: Any, target: Target, checkpoint: Checkpoint, warn: Callable[[str], None]
    ) -> None:
        self._client = client
        self._target = target
        self._checkpoint = checkpoint
        self._warn = warn
        self._search = uuid.uuid4().hex
        self._wanted = f"{target_key(target)} (release {__version__})"
        #: For each living worker, its machine and its hardware.
        self._known: dict[str, tuple[str, str]] = {}
        self._surveyed = 0.0
        #: By a job's key and a worker's address, the user's arrays as that worker holds them.
        self._scattered: dict[tuple[str, str], Any] = {}

    def start(self) -> None:
        self._machines()

    def close(self) -> None:
        self._scattered.clear()
        with suppress(Exception):  # The cluster may be gone, and its processes with it.
            self._client.run(_release, self._search, on_error="ignore", callback_timeout=1)

    def _survey(self) -> None:
        self._surveyed = time.monotonic()
        try:
            living = list(self._client.nthreads())
        except (OSError, RuntimeError, AttributeError) as error:
            raise RunError(f"The Dask scheduler cannot be reached: {error}") from None
        self._known = {
            address: self._known[address] for address in living if address in self._known
        }
        if new := [address for address in living if address not in self._known]:
            answers = self._client.run(_describe, self._target, workers=new, on_error="return")
            for address, answer in answers.items():
                if isinstance(answer, OSError):
                    continue  # It is dying, or not up yet.
                self._known[address] = (
                    ("", repr(answer)) if isinstance(answer, Exception) else answer
                )
                if (found := self._known[address][1]) != self._wanted:
                    self._warn(f"Dask worker {address} is not used: it has {found}.")

    def _machines(self) -> dict[str, list[str]]:
        """The workers of each machine that matches the target. Waits until there is one."""
        start = time.monotonic()
        while True:
            if time.monotonic() - self._surveyed > SURVEY_SECONDS:
                self._survey()
            machines: dict[str, list[str]] = {}
            for address, (machine, found) in sorted(self._known.items()):
                if found == self._wanted:
                    machines.setdefault(machine, []).append(address)
            if machines:
                return machines
            if time.monotonic() - start > (SURVEY_SECONDS * 4 if self._known else WAIT_SECONDS):
                found = "; ".join(sorted({each for _, each in self._known.values()})) or "nothing"
                raise ArgumentError(
                    f"No Dask worker matches the target, {self._wanted}. The cluster has: {found}."
                )
            self._checkpoint()
            time.sleep(0.05)

    def _exchange(
        self, method: str, job: Job, parcels: Iterator[_Parcel], number: Callable[[], float]
    ) -> Iterator[tuple[_Parcel, Any]]:
        """Send each parcel to a free machine, and again if its worker is lost."""
        waiting: list[_Parcel] = []
        out: dict[str, _Parcel] = {}
        try:
            while True:
                for machine, addresses in self._machines().items():
                    if machine in out:
                        continue
                    if (parcel := waiting.pop() if waiting else next(parcels, None)) is None:
                        break
                    parcel.address = addresses[0]
                    bare = job._replace(inputs=())
                    parcel.future = self._client.submit(
                        _Call(self._search, method, bare, parcel.kernels, number()),
                        self._inputs_on(parcel.address, job),
                        workers=[parcel.address],
                        key=f"tune-{uuid.uuid4().hex}",
                    )
                    out[machine] = parcel
                if not out:
                    return
                self._checkpoint()
                time.sleep(0.005)
                for machine, parcel in list(out.items()):
                    if not parcel.future.done() and parcel.address in self._known:
                        continue
                    del out[machine]
                    answer = self._fetch(parcel)
                    if isinstance(answer, str):
                        raise UnmeasurableError(answer)
                    parcel.losses += answer is None
                    if answer is not None or parcel.losses >= MAX_LOSSES:
                        yield parcel, answer
                    else:
                        self._surveyed = 0.0
                        waiting.append(parcel)
        finally:
            for parcel in out.values():
                parcel.future.release()

    def _inputs_on(self, address: str, job: Job) -> Any:
        """The user's arrays go to a worker once, and not with every parcel."""
        if all(array is None for array in job.inputs):
            return ()
        if (job.key, address) not in self._scattered:
            try:
                (sent,) = self._client.scatter([job.inputs], workers=[address], hash=False)
            except OSError:  # The worker is gone, and the parcel will count as lost.
                return job.inputs
            self._scattered[job.key, address] = sent
        return self._scattered[job.key, address]

    def _fetch(self, parcel: _Parcel) -> Any:
        """The answer, or None if it went down with its worker."""
        try:
            return parcel.future.result(timeout=1.0) if parcel.future.done() else None
        except Exception:  # Dask has many ways to say that a worker is gone.
            return None
        finally:
            parcel.future.release()

    def measure(
        self, job: Job, kernels: Iterable[Kernel], best: float
    ) -> Iterator[tuple[int, Outcome]]:
        def parcels() -> Iterator[_Parcel]:
            numbered = enumerate(kernels)
            while chunk := list(itertools.islice(numbered, CHUNK)):
                yield _Parcel([position for position, _ in chunk], [kernel for _, kernel in chunk])

        def to_beat() -> float:
            return best

        for parcel, outcomes in self._exchange("measure", job, parcels(), to_beat):
            outcomes = outcomes or [_LOST] * len(parcel.kernels)
            best = min(best, *(outcome.seconds for outcome in outcomes))
            yield from zip(parcel.positions, outcomes, strict=True)

    def compare(self, job: Job, kernels: Sequence[Kernel], seconds: float) -> list[Outcome]:
        parcels = iter([_Parcel([], list(kernels))])
        ((_, answer),) = self._exchange("compare", job, parcels, lambda: seconds)
        return answer or [_LOST] * len(kernels)


@dataclass(eq=False)
class _Call:
    """A call of `_serve` that Dask passes on whole, without searching its arguments for tasks."""

    search: str
    method: str
    job: Job
    kernels: list[Kernel]
    number: float
    intrinsics: tuple[Intrinsic, ...] = field(default_factory=declared)

    def __call__(self, inputs: Sequence[Any]) -> Any:
        job = self.job._replace(inputs=tuple(inputs))
        serve = partial(_serve, self.search, self.method, job, self.kernels, self.number)
        return knowing(self.intrinsics, serve)


_LOST = Outcome(failure="run", message=f"it was lost with {MAX_LOSSES} Dask workers in a row")
