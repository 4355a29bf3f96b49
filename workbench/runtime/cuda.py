"""Kernels built for an NVIDIA GPU."""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from itertools import combinations
from typing import Any

import numpy as np

from workbench.backends.c.expressions import counter_type
from workbench.backends.cuda.emit import dynamic_shared_bytes, emit_program, function_names
from workbench.backends.cuda.nvrtc import Compiled, Resources, compile_cuda
from workbench.errors import ArgumentError, BoundsError, RunError
from workbench.ir.dtypes import bf16
from workbench.ir.expr import Buffer
from workbench.ir.index import Size
from workbench.ir.program import Kernel
from workbench.lower.gpu.limits import DEFAULT_ARCH, capability, check_geometry
from workbench.lower.gpu.pipeline import lower_for_gpu
from workbench.lower.gpu.printer import program_text
from workbench.lower.gpu.vectors import MAX_BYTES
from workbench.pytorch import is_tensor, note_write, without_gradient
from workbench.runtime.arguments import checked_arrays
from workbench.runtime.driver import DeviceArray, device, device_problem
from workbench.runtime.executable import Executable
from workbench.runtime.sizes import sizes_of_call
from workbench.target import Target


def device_name() -> str:
    """The GPU's name, or "" if there is none."""
    return "" if device_problem() else device().name


def architecture(target: Target) -> str:
    """The architecture that a GPU target names, else the device's, else a common one."""
    is_known = target.kind == "cuda" and not target.arch and not device_problem()
    return device().arch if is_known else target.arch or DEFAULT_ARCH


def _is_on_device(array: Any) -> bool:
    # A tensor that records gradients raises when it is asked for the interface.
    return bool(array.is_cuda) if is_tensor(array) else hasattr(array, "__cuda_array_interface__")


def _borrowed(kernel: Kernel, param: Buffer, array: Any) -> DeviceArray:
    """Another library's device array, checked against a parameter."""
    try:
        described = (
            without_gradient(array) if is_tensor(array) else array
        ).__cuda_array_interface__
    except ValueError as error:
        raise ArgumentError(
            f"Argument {param.name} of {kernel.name} is refused: {error}."
        ) from None
    shape, dtype = tuple(described["shape"]), np.dtype(described["typestr"])
    if (dtype.kind, dtype.itemsize) == ("V", 2):  # The interface has no name for bf16.
        dtype = bf16.numpy
    pointer, is_read_only = described["data"]
    dense = [math.prod(shape[axis + 1 :]) * dtype.itemsize for axis in range(len(shape))]
    strides = zip(shape, described.get("strides") or dense, dense, strict=True)
    problem = ""
    if dtype != param.dtype.numpy:
        problem = f"must have dtype {param.dtype.numpy}, not {dtype}"
    elif param.dims and len(shape) != len(param.dims):
        problem = f"needs {len(param.dims)} axes, not {len(shape)}"
    elif not param.dims and shape != param.shape:
        problem = f"must have shape {param.shape}, not {shape}"
    elif param.is_scalar:
        problem = "must be a number"
    elif all(shape) and any(size > 1 and has != needs for size, has, needs in strides):
        problem = "must be C-contiguous"
    elif described.get("mask") is not None:
        problem = "must not have a mask"
    elif is_read_only and param in kernel.outputs:
        problem = "is written by the kernel, but the array is read-only"
    elif all(shape) and (number := device().owner_of(pointer)):
        problem = (
            f"is on GPU {number}, but kernels run on GPU 0. Move it there, or choose the device "
            "with CUDA_VISIBLE_DEVICES"
        )
    if problem:
        raise ArgumentError(f"Argument {param.name} of {kernel.name} {problem}.")
    if param in kernel.outputs:
        note_write(array)
    return DeviceArray(pointer, shape, dtype, array)


class CudaExecutable(Executable):
    """Compiled when it is built, and loaded on the device when it is first called.

    numpy arrays are copied there and back. Those with `__cuda_array_interface__` are not.
    """

    def __init__(self, kernel: Kernel, target: Target, compiled: Compiled | None = None) -> None:
        super().__init__(kernel, target)
        self.program = lower_for_gpu(kernel, architecture(target))
        self.compiled = compiled or compile_cuda(emit_program(self.program), self.program.arch)
        #: Calls share the temporaries, so they take turns.
        self._lock = threading.RLock()
        self._scratch: dict[Buffer, DeviceArray] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        target = Target("cuda", arch=self.program.arch)
        return CudaExecutable, (self.kernel, target, self.compiled), {"original": self.original}

    @property
    def resources(self) -> list[Resources]:
        """The registers, shared memory and spills of each launch."""
        reported = {each.name: each for each in self.compiled.resources}
        return [
            reported[name]._replace(
                shared_bytes=dynamic_shared_bytes(x) or reported[name].shared_bytes
            )
            for name, x in zip(function_names(self.program), self.program.launches, strict=True)
        ]

    def __repr__(self) -> str:
        return "\n  ".join([super().__repr__(), *map(str, self.resources)])

    def sources(self) -> Mapping[str, Callable[[], str]]:
        return {
            "cuda": lambda: emit_program(self.program),
            "ptx": lambda: self.compiled.ptx,
            "lowered": lambda: program_text(self.program),
        }

    def checked(self, given: Sequence[Any]) -> list[Any]:
        kernel = self.kernel
        pairs = list(zip(kernel.params, given, strict=True))
        there = {p: _borrowed(kernel, p, x) for p, x in pairs if _is_on_device(x)}
        for (first, one), (second, other) in combinations(there.items(), 2):
            end = min(one.pointer + one.nbytes, other.pointer + other.nbytes)
            if max(one.pointer, other.pointer) < end and {first, second} & set(kernel.outputs):
                raise ArgumentError(
                    f"Arguments {first.name} and {second.name} of {kernel.name} overlap in "
                    "memory, and the kernel writes one of them; pass a copy."
                )
        here = {param: array for param, array in pairs if param not in there}
        on_host = checked_arrays(Kernel(kernel.name, tuple(here), kernel.body), list(here.values()))
        arrays = {**there, **dict(zip(here, on_host, strict=True))}
        return [arrays[param] for param in kernel.params]

    def _image(self) -> bytes:
        """A cubin suits one family of devices. The driver compiles PTX for later ones."""
        built, present = self.program.arch, device().arch
        is_specific = built.endswith("a") and capability(present) != capability(built)
        if is_specific or capability(present) < capability(built):
            raise RunError(
                f"{self.kernel.name} was built for {built}, but the {device().name} is {present}."
            )
        is_kin = capability(present) // 10 == capability(built) // 10
        if is_kin:
            return self.compiled.cubin
        if device().release < self.compiled.release:
            # A driver refuses PTX that is newer than itself, but not a cubin of its major version.
            return compile_cuda(emit_program(self.program), present).cubin
        return self.compiled.ptx.encode() + b"\0"

    def _module(self) -> Any:
        image = self._image()
        with device().current() as driver:
            try:
                return driver.module_from_buffer(image)
            except driver.Error as error:
                if advice := device().driver_advice(self.compiled.release):
                    raise RunError(f"The GPU refused {self.kernel.name}. {advice}") from error
                raise

    @cached_property
    def _functions(self) -> list[Any]:
        functions: list[Any] = []
        device().keep(self, functions)  # Each holds its module.
        with device().current() as driver:
            module = self._module()
            for name, launch in zip(
                function_names(self.program), self.program.launches, strict=True
            ):
                function = module.get_function(name)
                if size := dynamic_shared_bytes(launch):
                    function.set_attribute(
                        driver.function_attribute.MAX_DYNAMIC_SHARED_SIZE_BYTES, size
                    )
                counters = ["i" if counter_type(v) == "int" else "q" for v in launch.counters]
                counters += "q" * len(self.program.sizes)
                status = ["P"] if self.program.checks else []
                function.prepare("".join(["P" * len(launch.buffers), *counters, *status]))
                functions.append(function)
        return functions

    def _temporaries(self, sizes: Mapping[Size, int]) -> dict[Buffer, DeviceArray]:
        """They only ever grow."""
        for buffer in self.program.scratch:
            count = self.program.elements(buffer).evaluate(sizes)
            if buffer not in self._scratch or self._scratch[buffer].shape[0] < count:
                self._scratch[buffer] = DeviceArray.empty((count,), buffer.dtype.numpy)
        return self._scratch

    def _sizes(self, arrays: Sequence[Any]) -> dict[Size, int]:
        found = sizes_of_call(self.kernel, arrays)
        return {size: found[size.name] for size in self.program.sizes}

    @cached_property
    def _status(self) -> DeviceArray:
        return DeviceArray.from_numpy(np.zeros(2, np.int64))

    def enqueue(
        self,
        arrays: Sequence[DeviceArray],
        repeats: int = 1,
        sizes: Mapping[Size, int] | None = None,
    ) -> None:
        """Launch on checked device arrays, aligned to 16 bytes, without waiting. See `finish`."""
        program, functions, sizes = self.program, self._functions, sizes or {}
        memory = {**dict(zip(program.params, arrays, strict=True)), **self._temporaries(sizes)}
        last = [*sizes.values(), *([self._status.pointer] if program.checks else [])]
        calls = []
        for launch in program.launches:
            grid = tuple(each.evaluate(sizes) for each in launch.grid)
            if launch.open_grid:
                check_geometry(self.kernel.name, launch.geometry._replace(grid=grid), program.arch)
            pointers = [memory[each].pointer for each in launch.buffers]
            calls.append((grid, launch.geometry.block, pointers, dynamic_shared_bytes(launch)))
        sequence = list(program.sequence(sizes)) if sizes else self._sequence
        with device().current():
            for _ in range(repeats):
                for number, counters in sequence:
                    grid, block, pointers, shared = calls[number]
                    if grid[0]:
                        functions[number].prepared_call(
                            grid, block, *pointers, *counters, *last, shared_size=shared
                        )

    @cached_property
    def _sequence(self) -> list[tuple[int, tuple[int, ...]]]:
        return list(self.program.sequence())

    def finish(self) -> None:
        """Wait for the device. Raises if an index read from data was out of range."""
        with device().current() as driver:
            driver.Context.synchronize()
        if self.program.checks:
            number, index = self._status.numpy().tolist()
            if number:
                self._status.copy_from(np.zeros(2, np.int64))
                raise BoundsError(self.program.checks[number - 1].message(index))

    def _on_device(self, arrays: Sequence[Any]) -> list[DeviceArray]:
        """The arrays where the GPU can use them. Wide loads need a copy of a misaligned view."""
        with device().current() as driver:
            driver.Context.synchronize()  # Another library may still be filling them.
        result = []
        for array in arrays:
            if not isinstance(array, DeviceArray) or array.pointer % MAX_BYTES:
                array, source = DeviceArray.empty(array.shape, array.dtype), array
                array.copy_from(source)
            result.append(array)
        return result

    @contextmanager
    def _turn(self) -> Iterator[None]:
        with self._lock:
            yield
            self.finish()

    def run(self, arrays: Sequence[Any]) -> None:
        sizes, here = self._sizes(arrays), [isinstance(each, np.ndarray) for each in arrays]
        # Those on the device are known to lie apart, so any separate arrays can stand for them.
        with self.dense(
            [x if y else np.empty(0) for x, y in zip(arrays, here, strict=True)]
        ) as dense:
            self._run([x if y else z for x, y, z in zip(dense, here, arrays, strict=True)], sizes)

    def _run(self, arrays: Sequence[Any], sizes: Mapping[Size, int]) -> None:
        resident = self._on_device(arrays)
        with self._turn():
            self.enqueue(resident, 1, sizes)
        for param, given, used in zip(self.kernel.params, arrays, resident, strict=True):
            if param in self.kernel.outputs and not isinstance(given, DeviceArray):
                used.numpy(given)
            elif param in self.kernel.outputs and given is not used:
                given.copy_from(used)
                self.finish()

    def timer(self, arrays: Sequence[Any]) -> Callable[[int], float]:
        """Times the launches alone, with events on the device; copies are made once, before."""
        sizes = self._sizes(arrays)
        resident = self._on_device(
            [np.array(x, order="C") if isinstance(x, np.ndarray) else x for x in arrays]
        )
        self.enqueue(resident, 0, sizes)

        def timed(repeats: int) -> float:
            with self._turn(), device().current() as driver:
                start, end = driver.Event(), driver.Event()
                start.record()
                self.enqueue(resident, repeats, sizes)
                end.record()
                end.synchronize()
                seconds = float(start.time_till(end)) / 1e3
                del start, end  # While their context is current.
            return seconds

        return timed
