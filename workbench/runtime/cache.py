"""The disk cache of what the compiler makes. Losing any of it costs only time.

An entry is a file: a SHA-256 of its key and content, a line of JSON, and raw bytes.
"""

from __future__ import annotations

import hashlib
import json
import os
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from workbench.analysis.intrinsics import intrinsics_in
from workbench.folders import cache_folder
from workbench.ir.encoding import decoded, encoded, exact_key
from workbench.ir.program import Kernel, as_kernel
from workbench.target import Target

T = TypeVar("T")

MAX_BYTES = 256 << 20
#: Entries are spread over this many folders, each with its share of the room, so that making
#: room never has to list them all.
SHELVES = 16
_DISK_BLOCK = 4096
_CHECKSUM_BYTES = 32


def _compiler_version() -> str:
    """Changes with LLVM, Python, and the source of all that has a say in generated code."""
    from llvmlite import __version__, binding

    digest = hashlib.sha256(repr((__version__, binding.llvm_version_info, sys.version)).encode())
    package = Path(__file__).parents[1]
    for path in sorted(package.rglob("*.py")):
        name = path.relative_to(package)
        if name.parts[0] not in ("cli", "ui"):
            with suppress(OSError):
                digest.update(f"\0{name}\0".encode() + path.read_bytes())
    return digest.hexdigest()


# Taken now, since the files may be upgraded under a running process.
COMPILER_VERSION = _compiler_version()


def code_folder() -> Path:
    return cache_folder() / "code"


def key_of(purpose: str, kernel: Kernel, target: Target) -> str:
    cpu = target.processor
    machine = (cpu.triple, cpu.name, sorted(cpu.features), cpu.caches)
    # A name in the kernel may stand for other code than it did.
    used = [(exact_key(x.description), x.scopes, x.codes) for x in intrinsics_in(kernel) if x]
    parts = (COMPILER_VERSION, purpose, exact_key(kernel), target, machine, used)
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def _path(key: str) -> Path:
    return code_folder() / f"{int(key[:4], 16) % SHELVES:x}" / key


def _checksum(key: str, content: bytes) -> bytes:
    return hashlib.sha256(key.encode() + content).digest()


def _read(key: str) -> tuple[Any, bytes]:
    path = _path(key)
    whole = path.read_bytes()
    content = whole[_CHECKSUM_BYTES:]
    if whole[:_CHECKSUM_BYTES] != _checksum(key, content):
        raise ValueError("damaged")
    with suppress(OSError):
        os.utime(path)  # The entries used longest ago are the first to go.
    line, _, raw = content.partition(b"\n")
    return json.loads(line), raw


def _write(key: str, data: Any, raw: bytes) -> None:
    path, content = _path(key), json.dumps(data).encode() + b"\n" + raw
    # What is here gets executed, so the folder is its owner's alone.
    code_folder().mkdir(0o700, parents=True, exist_ok=True)
    path.parent.mkdir(exist_ok=True)
    handle, draft = tempfile.mkstemp(".part", dir=path.parent)
    try:
        with open(handle, "wb") as file:
            file.write(_checksum(key, content) + content)
        os.replace(draft, path)
    except BaseException:
        os.unlink(draft)
        raise
    _make_room(path.parent)


def _make_room(shelf: Path) -> None:
    entries = []
    for entry in list(os.scandir(shelf)):
        with suppress(OSError):
            status = entry.stat()
            entries.append((status.st_mtime_ns, max(status.st_size, _DISK_BLOCK), entry.path))
    used = 0
    for _, size, path in sorted(entries, reverse=True):
        used += size
        if used > MAX_BYTES // SHELVES:
            with suppress(OSError):
                os.unlink(path)


def cached(
    key: str,
    make: Callable[[], T],
    save: Callable[[T], tuple[Any, bytes]],
    load: Callable[[Any, bytes], T],
) -> T:
    """The stored value, or else a new one. `save` gives JSON data and bytes; `load` takes them."""
    with suppress(OSError, ValueError, LookupError, TypeError):
        return load(*_read(key))
    value = make()
    with suppress(OSError, TypeError):
        _write(key, *save(value))
    return value


def scheduled(purpose: str, kernel: Kernel, target: Target, make: Callable[[], object]) -> Kernel:
    """The kernel of the schedule that `make` gives. `purpose` has all else that it depends on."""
    return cached(
        key_of(purpose, kernel, target),
        lambda: as_kernel(make()),
        lambda result: (encoded(result), b""),
        lambda data, _: as_kernel(decoded(data)),
    )
