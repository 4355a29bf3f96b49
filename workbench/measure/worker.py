"""Calling functions in a process of their own, which can be stopped in the middle of native code.

Whatever a kernel does to that process, the caller loses only the one call.
"""

from __future__ import annotations

import math
import os
import pickle
import select
import signal
import socket
import struct
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import IO, Any, NamedTuple, TypeVar

from workbench.analysis.intrinsics import declared, knowing
from workbench.errors import Error, RunError

T = TypeVar("T")
LENGTH = struct.Struct("!Q")
POLL_SECONDS = 0.05
#: What a fresh worker gets for its imports, on top of the limit of its first request.
START_SECONDS = 60.0
_SERVE = "from workbench.measure.worker import serve; serve()"

#: Called often during any wait. It raises to end the wait.
Checkpoint = Callable[[], None]


def _framed(message: object) -> bytes:
    body = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return LENGTH.pack(len(body)) + body


class Reply(NamedTuple):
    #: "done", "error", "crash" or "timeout". For the last three, `value` is a message.
    status: str
    value: Any


class Worker:
    """One process, started fresh rather than forked, that serves a request at a time."""

    def __init__(self, **environment: str) -> None:
        self._environment = environment
        self._process: subprocess.Popen[bytes] | None = None
        self._log: IO[bytes] | None = None
        self.is_busy = False
        #: What the caller has had this very process prepare.
        self.prepared = ""
        #: The requests that this process has served.
        self.requests = 0

    def ensure_started(self) -> None:
        if self._process is not None and self._process.poll() is None:
            return
        self.kill()
        self._channel, theirs = socket.socketpair()
        self._channel.setblocking(False)
        self._log = tempfile.TemporaryFile()
        search_path = os.pathsep.join(entry or os.getcwd() for entry in map(str, sys.path))
        environment = os.environ | self._environment | {"PYTHONPATH": search_path}
        arguments = [str(theirs.fileno()), str(os.getpid())]
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", _SERVE, *arguments],
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=self._log,
                env=environment,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C is for the caller, which then ends its workers.
            )
        self._unread = b""

    def kill(self) -> None:
        if self._process is not None:
            self._process.kill()
            self._process.wait()
            self._channel.close()
        if self._log is not None:
            self._log.close()
        self._process = self._log = None
        self.is_busy, self.prepared, self.requests = False, "", 0

    def call(self, function: Callable[[], T], checkpoint: Checkpoint = lambda: None) -> T:
        """The function's result, with no time limit. If `checkpoint` raises, the process ends."""
        self.send(function, math.inf, math.inf)
        try:
            reply = first_reply([self], checkpoint)[1]
        except BaseException:
            self.kill()
            raise
        if reply.status != "done":
            raise RunError(reply.value)
        return reply.value  # type: ignore[no-any-return]

    def send(self, function: Callable[[], object], limit: float, patience: float) -> None:
        """Begin a call. It has `limit` seconds, and `patience` after each `still_working`."""
        if self.is_busy:
            self.kill()
        self.ensure_started()
        self._unsent = memoryview(_framed(partial(knowing, declared(), function)))
        self._limit, self._patience = limit, patience
        self._deadline = time.monotonic() + limit + (0 if self.requests else START_SECONDS)
        self.is_busy = True
        self._write()

    def _write(self) -> None:
        # A dead process shows as the end of what there is to read.
        with suppress(BlockingIOError, ConnectionError):
            while self._unsent:
                self._unsent = self._unsent[self._channel.send(self._unsent) :]

    def poll(self) -> Reply | None:
        """The reply, if there is one by now. A worker that crashed or is overdue is ended."""
        self._write()
        while True:
            while (message := self._take()) is not None:
                if message[0] != "working":
                    self.is_busy = False
                    self.requests += 1
                    return Reply(*message)
                self._limit = self._patience
                self._deadline = time.monotonic() + self._patience
            try:
                received = self._channel.recv(1 << 20)
            except BlockingIOError:
                break
            except ConnectionError:
                received = b""
            if not received:
                return Reply("crash", self._obituary())
            self._unread += received
        if time.monotonic() < self._deadline:
            return None
        self.kill()
        return Reply("timeout", f"it did not finish within {self._limit:.3g} s")

    def _take(self) -> tuple[str, Any] | None:
        if len(self._unread) < LENGTH.size:
            return None
        end = LENGTH.size + LENGTH.unpack_from(self._unread)[0]
        if len(self._unread) < end:
            return None
        body, self._unread = self._unread[LENGTH.size : end], self._unread[end:]
        return pickle.loads(body)  # type: ignore[no-any-return]

    def _obituary(self) -> str:
        assert self._process is not None and self._log is not None
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(1.0)
        status = self._process.returncode or 0
        self._log.seek(0)
        last = self._log.read().decode(errors="replace").strip().rpartition("\n")[2]
        self.kill()
        how = signal.strsignal(-status) if status < 0 else f"exit status {status}"
        return f"the worker process died ({how}){': ' if last else ''}{last[:300]}"

    def watch(self, poller: select.poll) -> None:
        poller.register(self._channel, select.POLLIN | (select.POLLOUT if self._unsent else 0))


def first_reply(workers: Sequence[Worker], checkpoint: Checkpoint) -> tuple[Worker, Reply]:
    """Wait for any of some busy workers."""
    while True:
        poller = select.poll()
        for worker in workers:
            if (reply := worker.poll()) is not None:
                return worker, reply
            worker.watch(poller)
        checkpoint()
        poller.poll(POLL_SECONDS * 1000)


#: In a worker process, its channel to the parent.
_parent: socket.socket | None = None


def still_working() -> None:
    """In a worker, ask for more time."""
    if _parent is not None:
        _parent.sendall(_framed(("working", None)))


def _end_with(parent: int) -> None:
    """End when the parent does, even in the middle of a kernel that never returns."""
    while os.getppid() == parent:
        time.sleep(0.1)
    os._exit(1)


def serve() -> None:
    """The program of a worker process."""
    global _parent
    descriptor, parent = map(int, sys.argv[1:])
    threading.Thread(target=_end_with, args=(parent,), daemon=True).start()
    _parent = socket.socket(fileno=descriptor)
    _parent.setblocking(True)
    reader = _parent.makefile("rb")
    while len(header := reader.read(LENGTH.size)) == LENGTH.size:
        body = reader.read(*LENGTH.unpack(header))
        try:
            reply = "done", pickle.loads(body)()
        except Exception as error:  # A bug that one kernel brings out costs only that call.
            kind = "" if isinstance(error, Error) else f"{type(error).__name__}: "
            reply = "error", f"{kind}{error}"
        _parent.sendall(_framed(reply))
    os._exit(0)
