"""Building kernels exactly as they are scheduled."""

from __future__ import annotations

from pkgutil import resolve_name

from workbench.ir.program import Kernel, Module
from workbench.runtime.cpu import CpuExecutable
from workbench.runtime.executable import Executable, ExecutableModule
from workbench.target import Target

#: The class for each other kind of target, loaded on first use.
EXECUTABLES = {
    "reference": "workbench.runtime.executable:Interpreted",
    "cuda": "workbench.runtime.cuda:CudaExecutable",
    "emulator": "workbench.runtime.emulated:EmulatedExecutable",
}


def build_kernel(kernel: Kernel, target: Target, check_bounds: bool = False) -> Executable:
    """With `check_bounds`, a CPU build checks every address, not only those that data decides."""
    if target.kind == "cpu":
        return CpuExecutable(kernel, target, check_bounds)
    return resolve_name(EXECUTABLES[target.kind])(kernel, target)  # type: ignore[no-any-return]


def build_module(
    module: Module, target: Target, check_bounds: bool = False
) -> Executable | ExecutableModule:
    built = {name: build_kernel(kernel, target, check_bounds) for name, kernel in module.items()}
    return ExecutableModule(built) if len(built) > 1 else next(iter(built.values()))
