"""What code is built for: a CPU's vector unit and caches, or a GPU's architecture."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass, replace
from functools import cache
from typing import ClassVar

from workbench import host
from workbench.errors import ArgumentError

KINDS = ("cpu", "cuda", "emulator", "reference")
MAX_THREADS = 256


@dataclass(frozen=True)
class Processor:
    """A CPU, as the code generator and the design space see it."""

    triple: str
    name: str
    features: frozenset[str]
    #: Bytes of data cache at levels 1 and 2 for one core, and at level 3 for all.
    caches: tuple[int, int, int] = (32 << 10, 512 << 10, 16 << 20)

    # What costs are guessed from. These differ too little between CPUs to be worth detecting.
    line_bytes: ClassVar[int] = 64
    #: The lines of one set of the first level of cache.
    ways: ClassVar[int] = 8
    #: Bytes that one core moves in a cycle, from the second level of cache and from beyond it.
    near_bytes: ClassVar[int] = 32
    far_bytes: ClassVar[int] = 10
    #: Cycles lost on a line from a far cache that was not read ahead, with others in flight.
    miss_cycles: ClassVar[int] = 10
    #: Cycles before a multiply-add's result can be used again.
    latency: ClassVar[int] = 4
    #: Cycles to hand a loop to the other threads and collect them again.
    dispatch_cycles: ClassVar[int] = 6000

    @property
    def is_arm(self) -> bool:
        return self.triple.startswith(("aarch64", "arm64"))

    @property
    def vector_bytes(self) -> int:
        return 64 if "avx512f" in self.features else 32 if "avx" in self.features else 16

    @property
    def vector_registers(self) -> int:
        return 32 if self.is_arm or "avx512f" in self.features else 16


@dataclass(frozen=True)
class GraphicsProcessor:
    """A GPU, as the design space guesses costs for it. The figures are an A100's."""

    processors: int = 108
    #: What one processor holds at a time.
    resident_blocks: int = 16
    resident_threads: int = 2048
    registers: int = 1 << 16
    registers_per_thread: int = 255
    #: Bytes that all processors together move in a cycle, to or from global memory.
    bytes_per_cycle: int = 1200
    launch_cycles: int = 4000
    #: Cycles to start and end a block, and until a load from global memory arrives.
    block_cycles: int = 800
    memory_latency: int = 600
    #: Warps whose instructions one processor issues in a cycle.
    schedulers: int = 4


_AVX2 = frozenset({"sse4.2", "avx", "avx2", "fma", "f16c", "bmi", "bmi2"})
_AVX512 = _AVX2 | {"avx512f", "avx512bw", "avx512dq", "avx512vl", "avx512cd"}
_ARCHITECTURES = {
    "avx2": ("x86_64", "haswell", _AVX2),
    "avx512": ("x86_64", "skylake-avx512", _AVX512),
    "avx512vnni": ("x86_64", "cascadelake", _AVX512 | {"avx512vnni"}),
    "neon": ("aarch64", "generic", frozenset({"neon"})),
    "neondot": ("aarch64", "neoverse-n1", frozenset({"neon", "dotprod"})),
}
ARCHITECTURES = tuple(_ARCHITECTURES)
_ALIASES = {"aarch64": "neon", "arm64": "neon", "avx-512": "avx512", "native": "host"}


@cache
def host_processor() -> Processor:
    from llvmlite import binding

    try:
        features = frozenset(name for name, on in binding.get_host_cpu_features().items() if on)
    except RuntimeError:
        features = frozenset()
    triple, sizes = binding.get_process_triple(), host.cache_sizes()
    first, second, third = (sizes.get(n, size) for n, size in enumerate(Processor.caches, 1))
    found = Processor(triple, binding.get_host_cpu_name(), features, (first, second, third))
    return replace(found, features=features | host.arm_features()) if found.is_arm else found


@cache
def _named_processor(arch: str) -> Processor:
    machine, name, features = _ARCHITECTURES[arch]
    here = host_processor()
    if here.is_arm == (machine == "aarch64"):
        return Processor(here.triple, name, features, here.caches)
    return Processor(f"{machine}-unknown-linux-gnu", name, features)


def available_threads() -> int:
    """The CPUs that this process can keep busy. More threads would spin its quota away."""
    return math.ceil(min(host.allowed_cpus(), host.cpu_quota(), MAX_THREADS))


@dataclass(frozen=True, init=False)
class Target:
    """Where a kernel is to run.

    `kind` is "cpu", "cuda", "emulator" (GPU semantics on the CPU) or "reference" (the
    interpreter). For a CPU, `threads` defaults to the CPUs that this process may use, and `arch`
    is "host", "avx2", "avx512", "avx512vnni", "neon" or "neondot". For a GPU, `arch` is a name
    such as "sm_80"; without one, it is that of the device.

    With `online_softmax=False`, default schedules and searches never take the step of that name,
    which rounds differently from the loops that it replaces.
    """

    kind: str
    threads: int
    arch: str | None
    online_softmax: bool

    def __init__(
        self,
        kind: str = "cpu",
        threads: int | None = None,
        arch: str | None = None,
        *,
        online_softmax: bool = True,
    ) -> None:
        if kind not in KINDS:
            raise ArgumentError(f"Unknown target {kind!r}. Choose one of: {', '.join(KINDS)}.")
        if threads is None:
            threads = available_threads() if kind == "cpu" else 1
        if (
            isinstance(threads, bool)
            or not isinstance(threads, int)
            or not 0 < threads <= MAX_THREADS
        ):
            raise ArgumentError(
                f"threads must be a whole number from 1 to {MAX_THREADS}, not {threads!r}."
            )
        if kind in ("cuda", "emulator"):
            if arch is not None and not re.fullmatch(r"sm_\d{2,3}[af]?", str(arch)):
                raise ArgumentError(f'A GPU architecture is named like "sm_80", not {arch!r}.')
        else:
            name = str(arch or "host").lower()
            arch = _ALIASES.get(name, name)
            if arch != "host" and arch not in _ARCHITECTURES:
                choices = ", ".join(["host", *_ARCHITECTURES])
                raise ArgumentError(f"Unknown CPU architecture {arch!r}. Choose one of: {choices}.")
        if not isinstance(online_softmax, bool):
            raise ArgumentError(f"online_softmax is True or False, not {online_softmax!r}.")
        object.__setattr__(self, "online_softmax", online_softmax)
        object.__setattr__(self, "kind", kind)
        object.__setattr__(self, "threads", threads)
        object.__setattr__(self, "arch", arch)

    def __repr__(self) -> str:
        rest = "" if self.online_softmax else ", online_softmax=False"
        return f"Target(kind={self.kind!r}, threads={self.threads}, arch={self.arch!r}{rest})"

    @property
    def is_gpu(self) -> bool:
        return self.kind in ("cuda", "emulator")

    @property
    def processor(self) -> Processor:
        """The CPU that code is generated for."""
        return _named_processor(self.arch) if self.arch in _ARCHITECTURES else host_processor()

    @property
    def gpu(self) -> GraphicsProcessor:
        """The GPU that schedules are chosen for."""
        return GraphicsProcessor()

    @property
    def runs_here(self) -> bool:
        """Whether this machine's CPU can execute code built for `processor`."""
        here, wanted = host_processor(), self.processor
        return wanted.triple == here.triple and wanted.features <= here.features

    def lanes(self, element_bytes: int) -> int:
        """How many elements of a size fill one vector register."""
        return self.processor.vector_bytes // element_bytes

    def panel_width(self, element_bytes: int) -> int:
        """The width in which to pack a constant matrix: that of the best register tile."""
        return self.lanes(element_bytes) * (4 if self.processor.is_arm else 2)


def as_target(target: Target | str) -> Target:
    return target if isinstance(target, Target) else Target(target)
