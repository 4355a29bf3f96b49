"""Calling a function in a process of its own, which can be stopped in the middle of native code."""

from __future__ import annotations

import os
import pickle
import select
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from typing import Any, TypeVar

from workbench.errors import Error, RunError

T = TypeVar("T")
_POLL_SECONDS = 0.05
_SERVE = "import sys; sys.path[:] = sys.argv[1:]; import workbench.runtime.isolated as m; m.serve()"


class Abandoned(Exception):
    """The caller lost interest in a call, and its process was stopped."""


class Isolated:
    """One child process, started on first use and again after it ends. One call at a time."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None

    def call(
        self, function: Callable[..., T], *arguments: Any, abandon: Callable[[], bool] = bool
    ) -> T:
        """The function's result. `abandon` is asked now and then whether to give up waiting."""
        if self._process is None or self._process.poll() is not None:
            self.close()
            self._process = subprocess.Popen(
                [sys.executable, "-c", _SERVE, *sys.path],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                start_new_session=True,  # An interrupt of the notebook is not meant for it.
            )
        process = self._process
        assert process.stdin and process.stdout
        try:
            process.stdin.write(pickle.dumps((function, arguments)))
            process.stdin.flush()
            while not select.select([process.stdout], [], [], _POLL_SECONDS)[0]:
                if abandon():
                    self.close()
                    raise Abandoned
            failure, result = pickle.load(process.stdout)
        except (EOFError, OSError, pickle.UnpicklingError):
            self.close()
            raise RunError(f"Its process ended with the status {process.returncode}.") from None
        if failure:
            raise RunError(failure)
        return result  # type: ignore[no-any-return]

    def close(self) -> None:
        process, self._process = self._process, None
        if process is not None:
            process.kill()
            process.communicate()


def _end_with(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.5)
    os._exit(0)


def serve() -> None:
    """The child's side: answer calls until the parent goes, even in the middle of one."""
    threading.Thread(target=_end_with, args=(os.getppid(),), daemon=True).start()
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # What a call prints must not be taken for a reply.
    while True:
        try:
            function, arguments = pickle.load(sys.stdin.buffer)
        except EOFError:
            return
        try:
            reply = "", function(*arguments)
        except Exception as error:
            reply = str(error) if isinstance(error, Error) else repr(error), None
        replies.write(pickle.dumps(reply))
        replies.flush()
