"""Building kernels exactly as they are scheduled."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from workbench.ir.program import Kernel, Module
from workbench.runtime import cache
from workbench.runtime.cpu import CpuExecutable, compile_kernel
from workbench.runtime.executable import Executable, ExecutableModule, Interpreted
from workbench.runtime.returning import as_function
from workbench.target import Target


def build_kernel(
    kernel: Kernel,
    target: Target,
    check_bounds: bool = False,
    use_cache: bool = True,
    original: Kernel | None = None,
) -> Executable:
    """With `check_bounds`, a CPU build checks every address, not only those that data decides.

    Code that is used once, as a search's candidates are, should stay out of the disk cache.
    """
    built: Executable
    if target.kind == "cpu":
        compiled = None if use_cache else compile_kernel(kernel, target, check_bounds)
        built = CpuExecutable(kernel, target, check_bounds, compiled)
    elif target.kind == "reference":
        built = Interpreted(kernel, target)
    else:
        built = _build_for_gpu(kernel, target, use_cache)
    built.original = original or kernel
    return built


def _build_for_gpu(kernel: Kernel, target: Target, use_cache: bool) -> Executable:
    # Imported here, so that a first call on the CPU does not wait for the GPU's compiler.
    from workbench.backends.cuda.nvrtc import Compiled, Resources, compiler_version
    from workbench.runtime.cuda import CudaExecutable, architecture
    from workbench.runtime.emulated import EmulatedExecutable

    if target.kind == "emulator":
        return EmulatedExecutable(kernel, target)
    if not use_cache:
        return CudaExecutable(kernel, target)

    def save(built: CudaExecutable) -> tuple[Any, bytes]:
        return [built.compiled.ptx, built.compiled.resources], built.compiled.cubin

    def load(data: Any, cubin: bytes) -> CudaExecutable:
        resources = tuple(Resources(*each) for each in data[1])
        return CudaExecutable(kernel, target, Compiled(cubin, data[0], resources))

    key = cache.key_of(f"cubin {architecture(target)} {compiler_version()}", kernel, target)
    return cache.cached(key, lambda: CudaExecutable(kernel, target), save, load)


def joined(built: Mapping[str, Executable]) -> Executable | ExecutableModule:
    built = {name: as_function(each) for name, each in built.items()}
    return ExecutableModule(built) if len(built) > 1 else next(iter(built.values()))


def build_module(
    module: Module, target: Target, check_bounds: bool = False, original: Module | None = None
) -> Executable | ExecutableModule:
    plain = original or module
    return joined(
        {x: build_kernel(module[x], target, check_bounds, original=plain[x]) for x in module}
    )
