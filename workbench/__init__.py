"""Loop Workbench: write a loop nest in Python, schedule it step by step, and tune it.

This module is the public interface. The compiler, the tuner and the widgets load on first use.
"""

from pkgutil import resolve_name as _resolve_name
from typing import Any as _Any

from workbench import services as _services
from workbench.errors import ArgumentError, BoundsError, BuildError, Error, ParseError, RunError
from workbench.frontend.decorator import kernel
from workbench.frontend.functions import FUNCTIONS as _FUNCTIONS
from workbench.frontend.functions import grid
from workbench.frontend.sizes import sizes
from workbench.frontend.text import parse
from workbench.ir.dtypes import bf16, boolean, f16, f32, f64, i8, i16, i32, i64, u8, u16, u32, u64
from workbench.ir.index import MAX_SIZE as ENDLESS
from workbench.ir.program import Kernel, Module
from workbench.target import Target
from workbench.version import __version__

_ON_USE = {
    "Database": "workbench.tuner.database:Database",
    "DatabaseError": "workbench.tuner.database_file:DatabaseError",
    "IntrinsicRule": "workbench.space.cpu.intrinsics:IntrinsicRule",
    "ModelError": "workbench.models.graph:ModelError",
    "HazardError": "workbench.backends.emulator.threads:HazardError",
    "ModelTable": "workbench.ui.model_table:ModelTable",
    "Schedule": "workbench.schedule.schedule:Schedule",
    "ScheduleError": "workbench.schedule.errors:ScheduleError",
    "TensorCoreRule": "workbench.space.gpu.rules:TensorCoreRule",
    "Trace": "workbench.schedule.trace:Trace",
    "build": "workbench.api:build",
    "default_schedule": "workbench.space.default:default_schedule",
    "einsum": "workbench.ops.kernels:einsum",
    "explain": "workbench.coach.explaining:explain",
    "explore": "workbench.ui.exploring:explore",
    "export": "workbench.api:export",
    "intrinsic": "workbench.runtime.declaring:intrinsic",
    "intrinsic_group": "workbench.space.gpu.groups:intrinsic_group",
    "load_onnx": "workbench.models.load:load_onnx",
    "ops": "workbench.ops",
    "profile": "workbench.coach.profiling:profile",
    "running_searches": "workbench.tuner.background:running_searches",
    "sample_schedules": "workbench.space.sampling:sample_schedules",
    "start_tuning": "workbench.tuning:start_tuning",
    "suggest": "workbench.coach.suggestions:suggest",
    "tasks": "workbench.tuning:tasks",
    "tune": "workbench.tuning:tune",
    "wmma_group": "workbench.space.gpu.groups:wmma_group",
}

_services.PROVIDERS.update(
    script="workbench.ir.printer:script",
    sizes="workbench.ir.sizes:size_names",
    specialize="workbench.ir.sizes:specialize",
    read_trace="workbench.schedule.trace_text:read_trace",
    call="workbench.api:call",
    display="workbench.ui.display:mime_bundle",
)

__all__ = [
    "ArgumentError",
    "BoundsError",
    "BuildError",
    "ENDLESS",
    "Error",
    "Kernel",
    "Module",
    "ParseError",
    "RunError",
    "Target",
    "__version__",
    "bf16",
    "boolean",
    "f16",
    "f32",
    "f64",
    "grid",
    "i8",
    "i16",
    "i32",
    "i64",
    "kernel",
    "parse",
    "sizes",
    "u8",
    "u16",
    "u32",
    "u64",
]
__all__ += _ON_USE


def __getattr__(name: str) -> _Any:
    if name in _FUNCTIONS:
        return _FUNCTIONS[name]  # So that a kernel's body also runs as plain Python.
    if name not in _ON_USE:
        raise AttributeError(f"module 'workbench' has no attribute {name!r}")
    globals()[name] = _resolve_name(_ON_USE[name])
    return globals()[name]


def __dir__() -> list[str]:
    return sorted({*__all__, *_FUNCTIONS})
