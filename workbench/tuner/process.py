"""The parent's end of a worker process: requests with a time limit, and a fresh start."""

from __future__ import annotations

import os
import pickle
import select
import signal
import socket
import struct
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import IO, Any, NamedTuple

from workbench.tuner.measuring import Checkpoint

LENGTH = struct.Struct("!Q")
POLL_SECONDS = 0.05
#: What a fresh worker gets for its imports, on top of the limit of its first request.
START_SECONDS = 60.0


def framed(message: object) -> bytes:
    body = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return LENGTH.pack(len(body)) + body


class Reply(NamedTuple):
    #: "done", "error", "crash" or "timeout". For the last three, `value` is a message.
    status: str
    value: Any


class Worker:
    """One process, started fresh rather than forked, that serves a request at a time."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._log: IO[bytes] | None = None
        self.is_busy = False
        #: The job that the process has prepared.
        self.job_key = ""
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
        environment = os.environ | {"PYTHONPATH": search_path, "OPENBLAS_NUM_THREADS": "1"}
        arguments = [str(theirs.fileno()), str(os.getpid())]
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "workbench.tuner.worker", *arguments],
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=self._log,
                env=environment,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C is for the search, which then ends its workers.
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
        self.is_busy, self.job_key, self.requests = False, "", 0

    def send(self, method: str, arguments: Sequence[Any], limit: float, patience: float) -> None:
        """Begin a request. It has `limit` seconds, and `patience` after each sign of progress."""
        if self.is_busy:
            self.kill()
        self.ensure_started()
        self._unsent = memoryview(framed((method, arguments)))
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
