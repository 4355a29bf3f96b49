"""What the operating system says about this machine's CPUs, where LLVM and Python do not."""

from __future__ import annotations

import ctypes
import math
import os
import platform
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path, PurePosixPath

#: Where /proc and /sys are.
ROOT = Path("/")
#: By LLVM's name, each optional ARM feature that we use: the entry of Linux's auxiliary vector
#: (AT_HWCAP or AT_HWCAP2) and the bit in it, and its name on macOS.
_ARM_FEATURES = {"dotprod": (16, 20, "FEAT_DotProd"), "i8mm": (26, 13, "FEAT_I8MM")}


def _text(path: Path) -> str:
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""


def _sysctl(name: str) -> int:
    """A number that macOS reports, or 0 if it has none of that name."""
    value, size = ctypes.c_int64(), ctypes.c_size_t(8)
    pointers = ctypes.byref(value), ctypes.byref(size)
    ctypes.CDLL(None).sysctlbyname(name.encode(), *pointers, None, ctypes.c_size_t())
    return value.value


def cache_sizes() -> dict[int, int]:
    """Bytes of data cache by level, where known: 1 and 2 for one core, and 3 for all."""
    if platform.system() == "Darwin":
        # Apple's fast cores share their second level, which is also the last that is reported.
        fast = "hw.perflevel0"
        shared = _sysctl(f"{fast}.l2cachesize")
        sizes = {
            1: _sysctl(f"{fast}.l1dcachesize") or _sysctl("hw.l1dcachesize"),
            2: shared // max(_sysctl(f"{fast}.cpusperl2"), 1) or _sysctl("hw.l2cachesize"),
            3: _sysctl("hw.l3cachesize") or shared,
        }
    else:
        sizes = {}
        for folder in (ROOT / "sys/devices/system/cpu/cpu0/cache").glob("index*"):
            level, size, kind = (_text(folder / name) for name in ("level", "size", "type"))
            with suppress(ValueError, LookupError):
                if kind != "Instruction":
                    sizes[int(level)] = int(size[:-1]) << {"K": 10, "M": 20}[size[-1]]
    return {level: size for level, size in sizes.items() if size}


def cache_shapes() -> dict[int, tuple[int, int]]:
    """The bytes of a line and the lines of a set by level, where known. A 0 is not known."""
    if platform.system() == "Darwin":
        return dict.fromkeys((1, 2, 3), (_sysctl("hw.cachelinesize"), 0))
    shapes = {}
    for folder in (ROOT / "sys/devices/system/cpu/cpu0/cache").glob("index*"):
        names = "type", "level", "coherency_line_size", "ways_of_associativity"
        kind, level, line, ways = (_text(folder / name) for name in names)
        with suppress(ValueError):
            if kind != "Instruction":
                shapes[int(level)] = int(line), int(ways)
    return shapes


def arm_features() -> frozenset[str]:
    """The features of this ARM processor that choose our instructions."""
    found = {"neon"}
    for name, (entry, bit, key) in _ARM_FEATURES.items():
        if platform.system() == "Darwin":
            is_present = _sysctl(f"hw.optional.arm.{key}")
        else:
            is_present = ctypes.CDLL(None).getauxval(ctypes.c_ulong(entry)) >> bit & 1
        if is_present:
            found.add(name)
    return frozenset(found)


def _control_groups() -> Iterator[Path]:
    """The folders of this process's CPU control group and of those above it, in either version."""
    groups = {}
    for line in _text(ROOT / "proc/self/cgroup").splitlines():
        controllers, _, group = line.partition(":")[2].partition(":")
        if not controllers or "cpu" in controllers.split(","):
            groups["cgroup" if controllers else "cgroup2"] = PurePosixPath(group)
    for line in _text(ROOT / "proc/self/mountinfo").splitlines():
        mount, _, system = (part.split() for part in line.partition(" - "))
        if len(mount) > 4 and system and (own := groups.get(system[0])):
            # A container's mount often starts at its own group.
            inside = own.relative_to(mount[3]) if own.is_relative_to(mount[3]) else PurePosixPath()
            yield from (ROOT / mount[4].lstrip("/") / each for each in (inside, *inside.parents))


@cache
def cpu_quota() -> float:
    """How many CPUs' worth of time a container allows this process; infinite with no limit."""
    quota = math.inf
    for folder in _control_groups():
        numbers = _text(folder / "cpu.max").split() or [
            _text(folder / f"cpu.cfs_{name}_us") for name in ("quota", "period")
        ]
        # No limit is written as "max" or as -1.
        if len(numbers) == 2 and all(each.isdecimal() and int(each) for each in numbers):
            quota = min(quota, int(numbers[0]) / int(numbers[1]))
    return quota


def allowed_cpus() -> int:
    """The number of CPUs that this process may be put on, whatever its quota."""
    if platform.system() == "Linux":
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1
