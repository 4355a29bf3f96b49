"""Compiling LLVM text to object code, and loading that into this process."""

from __future__ import annotations

import ctypes
import ctypes.util
import os
import re
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from workbench.backends.llvm.polling import polling_module
from workbench.backends.llvm.pool import pool_module
from workbench.errors import BuildError
from workbench.target import Processor, host_processor

# llvmlite is not safe to enter from several threads.
_lock = threading.RLock()
#: What LLVM calls, unasked, to convert `f16` on a CPU that has no instruction for it.
_HELPERS = re.compile(rb"__(?:extendhf[sd]f2|trunc[sd]fhf2|gnu_[fh]2[fh]_ieee)(?=\0)")
#: The loader's table of outside addresses goes in the rest of an object's writable page, and it
#: aborts if there is no such page.
_ROOM = "\n@wb_room = global i64 0\n"
#: The module that defines each function of our own.
_OWN: dict[str, Callable[[Processor], str]] = {
    "wb_parallel": pool_module,
    "wb_time": pool_module,
    "wb_poll": polling_module,
    "wb_released": polling_module,
}


@cache
def _llvm() -> Any:
    from llvmlite import binding

    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    binding.initialize_native_asmparser()
    return binding


def _before_fork() -> None:
    """Wait for other threads to leave LLVM: the child would find its locks held for ever."""
    _lock.acquire()
    # The garbage collector enters llvmlite too, under llvmlite's own lock alone.
    _llvm().ffi.lib._lock._lock.acquire()


def _after_fork() -> None:
    _llvm().ffi.lib._lock._lock.release()
    _lock.release()


os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork)


def _new_machine(processor: Processor, for_linker: bool = False) -> Any:
    features = ",".join(f"+{feature}" for feature in sorted(processor.features))
    if processor == host_processor() and not processor.is_arm:
        # A virtual machine may hide features that the CPU's name implies.
        features = _llvm().get_host_cpu_features().flatten()
    target = _llvm().Target.from_triple(processor.triple)
    # The loader extends calls to reach the C library wherever it lies, but not in Mach-O. The
    # large code model does that too. It makes constants dearer, so it is used nowhere else.
    is_far = "apple" in processor.triple and not for_linker
    model = "large" if is_far else "small"
    return target.create_target_machine(processor.name, features, 2, "pic", model)


_machine = cache(_new_machine)


@contextmanager
def _prepared(text: str, processor: Processor) -> Iterator[Any]:
    llvm = _llvm()
    # The garbage collector might free a context before its module, which crashes.
    with _lock, llvm.create_context() as context, llvm.parse_assembly(text, context) as module:
        machine = _machine(processor)
        module.data_layout = str(machine.target_data)
        module.verify()
        # The text is in its final shape, so a full pipeline would cost time and gain nothing.
        with (
            llvm.create_pipeline_tuning_options(0) as options,
            llvm.create_pass_builder(machine, options) as builder,
            llvm.create_new_module_pass_manager() as passes,
        ):
            passes.add_always_inliner_pass()
            passes.add_sroa_pass()
            passes.add_instruction_combine_pass()
            passes.add_simplify_cfg_pass()
            passes.run(module, builder)
        yield module


def compile_object(text: str, processor: Processor, for_linker: bool = False) -> bytes:
    """Object code for `LoadedCode`, or else position-independent code for a system's linker."""
    with _prepared(text if for_linker else text + _ROOM, processor) as module:
        return bytes(_machine(processor, for_linker).emit_object(module))


def compile_assembly(text: str, processor: Processor, with_comments: bool = False) -> str:
    """LLVM's comments mark, among much else, each spill and reload."""
    with _prepared(text, processor) as module, _new_machine(processor) as machine:
        machine.set_asm_verbosity(with_comments)
        return str(machine.emit_assembly(module))


class LoadedCode:
    """Object code in memory. Its addresses are valid for as long as this object lives."""

    def __init__(self, code: bytes, needs: frozenset[str] = frozenset()) -> None:
        llvm = _llvm()
        with _lock:
            for symbol in needs | {name.decode() for name in _HELPERS.findall(code)}:
                _provide(symbol)
            # An engine takes over the target machine that it is given. llvmlite's memory manager
            # maps an object in one piece. LLVM's own may put its constants beyond the code's reach.
            self._engine = llvm.create_mcjit_compiler(
                llvm.parse_assembly(""), _new_machine(host_processor()), use_lmm=True
            )
            self._engine.add_object_file(llvm.ObjectFileRef.from_data(code))
            self._engine.finalize_object()

    def address(self, symbol: str) -> int:
        with _lock:
            found = int(self._engine.get_function_address(symbol))
        if not found:
            raise BuildError(f"The compiled code does not define {symbol}.")
        return found


def external_symbols(text: str) -> frozenset[str]:
    """The functions that a module calls but does not define, intrinsics aside."""
    declared = (line for line in text.splitlines() if line.startswith("declare "))
    names = (line[line.index("@") + 1 : line.index("(")] for line in declared)
    return frozenset(name for name in names if not name.startswith("llvm."))


@cache
def _libraries() -> list[ctypes.CDLL]:
    names = [None, *map(ctypes.util.find_library, ("m", "gcc_s"))]
    return [ctypes.CDLL(name) for name in names]


@cache
def _provide(symbol: str) -> None:
    """Resolve a symbol now: calling one that is missing would crash the process."""
    if symbol in _OWN:
        address: int | None = own_address(symbol)
    else:
        process = ctypes.CDLL(None)
        libraries = [process] if hasattr(process, symbol) else _libraries()
        found = [getattr(library, symbol) for library in libraries if hasattr(library, symbol)]
        address = ctypes.cast(found[0], ctypes.c_void_p).value if found else None
    if not address:
        raise BuildError(f"This machine's C library has no function {symbol}.")
    _llvm().add_symbol(symbol, address)


_resident: dict[Callable[[Processor], str], LoadedCode] = {}


def resident(module: Callable[[Processor], str]) -> LoadedCode:
    """The one copy of a module in this process. Threads may run it to the end, so it stays."""
    with _lock:
        if module not in _resident:
            text, host = module(host_processor()), host_processor()
            _resident[module] = LoadedCode(compile_object(text, host), external_symbols(text))
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(_resident[module]))
            _name_main_thread()
        return _resident[module]


def _name_main_thread() -> None:
    if polling_module in _resident:
        word = ctypes.c_uint64.from_address(_resident[polling_module].address("wb_main_thread"))
        word.value = threading.main_thread().ident or 0


# In a child, the main thread is the one that forked.
os.register_at_fork(after_in_child=_name_main_thread)


@cache
def own_address(symbol: str) -> int:
    return resident(_OWN[symbol]).address(symbol)


@cache
def _released() -> Callable[..., int]:
    return ctypes.PYFUNCTYPE(ctypes.c_int64, *[ctypes.c_void_p] * 6)(own_address("wb_released"))


def call(address: int, *words: Any) -> int:
    """Run loaded code without the GIL. Raises what a signal's handler raised meanwhile."""
    return _released()(address, *words, *[0] * (5 - len(words)))
