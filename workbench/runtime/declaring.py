"""`wb.intrinsic`: an instruction of the user's own, and the trial that its code has to pass.

Bad code can abort LLVM, crash or never end. So it first meets its description in a worker
process, and this process learns of it only afterwards.
"""

from __future__ import annotations

import ctypes
import re
import shutil
import subprocess
import tempfile
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from workbench.analysis.intrinsics import (
    INTRINSICS,
    TENSORIZE,
    Code,
    Intrinsic,
    check_description,
    register,
)
from workbench.backends.c.emit import emit_library
from workbench.backends.c.expressions import helper_name, tile_parameters
from workbench.backends.cuda.emit import emit_trial
from workbench.backends.cuda.fragments import fragment_parameters
from workbench.backends.cuda.nvrtc import compile_cuda
from workbench.backends.library import library_of
from workbench.backends.llvm.invocations import signature
from workbench.errors import ArgumentError, BuildError
from workbench.ir.dtypes import f16, is_float_array
from workbench.ir.expr import Buffer
from workbench.ir.index import Var
from workbench.ir.program import Kernel, Loop, LoopKind, as_kernel
from workbench.ir.tree import all_loops, fresh_name
from workbench.lower.pipeline import lower
from workbench.measure.judge import Run
from workbench.measure.worker import Worker, first_reply
from workbench.runtime.arguments import Array, example_arrays
from workbench.runtime.build import build_kernel
from workbench.runtime.cuda import architecture
from workbench.runtime.driver import device_problem
from workbench.runtime.judging import WrongResultError, judge_of
from workbench.schedule.requirements import SCOPES
from workbench.target import ARCHITECTURES, Target

#: The seconds that code may take to compile, and one run of it to end.
COMPILE_SECONDS, RUN_SECONDS = 60.0, 5.0
#: How many sets of inputs it must get right.
ROUNDS = 24
#: What makes LLVM code suit only one kind of processor.
_MACHINE_CODE = re.compile(r"@llvm\.(x86|aarch64)\.|\basm\b")
_LANGUAGES = {"llvm": "LLVM", "c": "C", "cuda": "CUDA"}


class _Trial(NamedTuple):
    code: Code
    target: Target
    #: Why the code can only be compiled here, if so.
    obstacle: str | None


def intrinsic(
    name: str,
    description: object,
    *,
    llvm: str | Mapping[str, str] | None = None,
    c: str | None = None,
    cuda: str | None = None,
    scopes: Mapping[str, str] | None = None,
) -> str:
    """Declare an instruction for `sch.tensorize(loop, name)` and the search. Gives the name.

    `description` is a small kernel: one nest around one store. `llvm`, `c` and `cuda` are each the
    body of a function that does the same; a back end that gets none runs the plain loops. `llvm`
    may also map processor features to bodies, the best first, as in `{"avx2 fma": ..., "": ...}`.
    `scopes` gives, by parameter, the storage scope that its buffer must have.

    Code is compiled, run and compared with the description in a worker process. If it fails there,
    this raises `BuildError`, and any earlier declaration of the name stands.
    """
    if not (isinstance(name, str) and re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]{0,99}", name)):
        raise ArgumentError(f'An intrinsic is named like a variable, as in "my_dot", not {name!r}.')
    if name in INTRINSICS and INTRINSICS[name].is_built_in:
        raise ArgumentError(f"{name} is a built-in intrinsic. Choose another name.")
    kernel = as_kernel(description)
    check_description(name, kernel)
    codes = (*_llvm_codes(llvm), *_codes("c", c), *_codes("cuda", cuda))
    declared = Intrinsic(name, kernel, _checked_scopes(kernel, scopes or {}), codes)
    if declared.fragments and any(len(param.shape) != 2 for param in kernel.params):
        raise ArgumentError(f"{name} works on fragments, so its parameters must be matrices.")
    if INTRINSICS.get(name) != declared:
        _examine(declared)
        register(declared)
    return name


def _codes(language: str, text: object, features: Sequence[str] = ()) -> list[Code]:
    if text is not None and not isinstance(text, str):
        raise ArgumentError(f"{language}= takes the body of a function as text, not {text!r}.")
    return [] if text is None else [Code(language, text, tuple(features))]


def _llvm_codes(given: str | Mapping[str, str] | None) -> list[Code]:
    if isinstance(given, Mapping):
        pairs = ((str(key).replace(",", " ").split(), text) for key, text in given.items())
        return [code for features, text in pairs for code in _codes("llvm", text, features)]
    # Nothing says what a machine's own instructions need, so they get all that this one has.
    is_special = isinstance(given, str) and _MACHINE_CODE.search(given)
    return _codes("llvm", given, sorted(Target().processor.features) if is_special else ())


def _checked_scopes(kernel: Kernel, scopes: Mapping[str, str]) -> tuple[tuple[str, str], ...]:
    names = [param.name for param in kernel.params]
    if not isinstance(scopes, Mapping) or not all(key in names for key in scopes):
        raise ArgumentError(f"scopes must map some of {', '.join(names)} to scopes: {scopes!r}.")
    for scope in scopes.values():
        if scope not in SCOPES:
            raise ArgumentError(
                f"{scope!r} is not a storage scope. There are: {', '.join(SCOPES)}."
            )
    return tuple(sorted(scopes.items()))


def _trials(declared: Intrinsic) -> Iterator[_Trial]:
    """Every way in which a build may come to use some of the code."""
    for arch in ("host", *ARCHITECTURES):
        target = Target("cpu", 1, arch)
        if code := declared.code_for("llvm", target.processor.features):
            yield _Trial(code, target, None if target.runs_here else f"this CPU is not {arch}")
    if code := declared.code_for("c"):
        yield _Trial(code, Target("cpu", 1), None)
    if code := declared.code_for("cuda"):
        apart = "a fragment's layout is known only to its group" if declared.fragments else None
        yield _Trial(code, Target("cuda"), "there is no GPU" if device_problem() else apart)


def _examine(declared: Intrinsic) -> None:
    trials, worker = list(_trials(declared)), Worker(OPENBLAS_NUM_THREADS="1")
    lapses: dict[Code, str | None] = {}
    try:
        for trial in trials:
            _ask(worker, declared, trial, "does not compile", _compile, COMPILE_SECONDS)
            if trial.obstacle is None:
                lapse = _ask(worker, declared, trial, "fails its check", _compare, RUN_SECONDS)
                lapses[trial.code] = lapses.get(trial.code) or lapse
    finally:
        worker.kill()
    for code in declared.codes:
        obstacles = [trial.obstacle for trial in trials if trial.code is code]
        subject = f"The {_LANGUAGES[code.language]} code of {declared.name}"
        if not obstacles:
            features = " ".join(code.features)
            warnings.warn(f"{subject} for {features!r} is chosen by no target here.", stacklevel=3)
        elif None not in obstacles:
            warnings.warn(f"{subject} compiles, but was not run: {obstacles[0]}.", stacklevel=3)
        elif lapse := lapses[code]:
            warnings.warn(f"{subject} is right only for finite inputs: {lapse}.", stacklevel=3)


def _ask(
    worker: Worker,
    declared: Intrinsic,
    trial: _Trial,
    failure: str,
    task: Callable[[Intrinsic, _Trial], str | None],
    seconds: float,
) -> str | None:
    worker.send(partial(task, declared, trial), seconds, seconds)
    status, said = first_reply([worker], lambda: None)[1]
    if status != "done":
        language, arch = trial.code.language, trial.target.arch
        where = f" for {arch}" if arch in ARCHITECTURES else ""
        raise BuildError(
            f"The {_LANGUAGES[language]} code of {declared.name} {failure}{where}: "
            f"{said.strip()}\nIt is the body of: {_heading(declared, language)}"
        )
    return said or None


def _heading(declared: Intrinsic, language: str) -> str:
    if language == "llvm":
        return f"define {signature(declared)}"
    is_for_warps = language == "cuda" and declared.fragments
    parameters = fragment_parameters(declared) if is_for_warps else tile_parameters(declared)
    return f"void {declared.name}({parameters})"


#: In the worker, what `_compile` has made for `_compare`.
_made: list[Run] = []


def _compile(declared: Intrinsic, trial: _Trial) -> None:
    """Build the description as one call of the code."""
    if trial.code.language == "cuda" and declared.fragments:
        compile_cuda(emit_trial(declared, trial.code), architecture(trial.target))
        return
    register(replace(declared, scopes=()))
    (nest,) = declared.description.body
    assert isinstance(nest, Loop)
    nest = replace(nest, annotations=((TENSORIZE, declared.name),))
    if trial.code.language == "cuda":
        taken = {loop.name for loop in all_loops(declared.description)}
        nest = Loop(Var(fresh_name("thread", taken), 1), (nest,), LoopKind.THREAD, "threadIdx.x")
    kernel = replace(declared.description, body=(nest,))
    if trial.code.language == "c":
        _made[:] = _compiled_c(declared, kernel, trial.target)
    else:
        _made[:] = [build_kernel(kernel, trial.target, use_cache=False).run]


def _compiled_c(declared: Intrinsic, kernel: Kernel, target: Target) -> list[Run]:
    """The code by itself, where the judge sees a write beside a tile, and as an export calls it."""
    if (compiler := shutil.which("cc")) is None:
        raise BuildError("C code is checked with the compiler `cc`, which is not on PATH")
    library = library_of({kernel.name: kernel}, "wb_trial")
    source = emit_library(library, {kernel.name: lower(kernel, target, keep_loops=True)}, 1)
    names = ", ".join(param.name for param in kernel.params)
    source += (
        f"void wb_alone({tile_parameters(declared)}) {{ {helper_name(declared)}({names}); }}\n"
    )
    native = "-mcpu=native" if target.processor.is_arm else "-march=native"
    flags = ["-O2", native, "-shared", "-fPIC", "-fstack-protector-all", "-xc", "-", "-lm"]
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "trial.so"
        done = subprocess.run(
            [compiler, *flags, "-o", path], input=source, text=True, capture_output=True
        )
        if done.returncode:
            raise BuildError(done.stderr)
        loaded = ctypes.CDLL(str(path))
    return [
        lambda arrays: loaded.wb_alone(*(ctypes.c_void_p(x.ctypes.data) for x in arrays)),
        lambda arrays: loaded.wb_trial(*map(_c_argument, kernel.params, arrays)),
    ]


def _c_argument(param: Buffer, array: Array) -> Any:
    if not param.is_scalar:
        return ctypes.c_void_p(array.ctypes.data)
    number = array.view(np.uint16) if param.dtype.is_half else array
    return np.ctypeslib.as_ctypes_type(number.dtype)(number.item())


def _inputs(kernel: Kernel, seed: int) -> list[Array]:
    """Small numbers, large ones, and those where code may go wrong: zeros, ties and extremes."""
    arrays, rng = example_arrays(kernel, seed), np.random.default_rng(seed)
    for param, array in zip(kernel.params, arrays, strict=True):
        if param.dtype.is_float:
            far = 2.0**4 if param.dtype is f16 else 2.0**12
            array *= array.dtype.type((1, 4, 16, far, 1 / far, 4)[seed % 6])
            if seed % 6 == 5:
                array[...] = np.trunc(array.astype(np.float64)) / 2
        elif seed % 3:
            low, high = param.dtype.limits
            array[...] = rng.integers(low, high, param.shape, array.dtype, endpoint=True)
            if seed % 3 == 2:
                array[...] = rng.choice(np.array([low, high], array.dtype), param.shape)
    return arrays


def _unbounded_inputs(kernel: Kernel, seed: int) -> list[Array]:
    """Each float input gets an infinity or a NaN."""
    arrays, rng = example_arrays(kernel, seed), np.random.default_rng(seed)
    for array in filter(is_float_array, arrays):
        array.flat[rng.integers(array.size)] = (np.nan, np.inf, -np.inf)[seed % 3]
    return arrays


def _first_fault(description: Kernel, inputs: Iterable[list[Array]]) -> str:
    judges = (judge_of(description, Target("cpu", 1), arrays) for arrays in inputs)
    faults = filter(None, (judge.mismatch(run) for judge in judges for run in _made))
    return next(faults, "").replace("the unscheduled kernel", "the description")


def _compare(declared: Intrinsic, _: _Trial) -> str:
    """Gives a fault that only infinities or NaN show, which hardware often treats its own way."""
    kernel = declared.description
    if fault := _first_fault(kernel, (_inputs(kernel, seed) for seed in range(ROUNDS))):
        raise WrongResultError(fault)
    return _first_fault(kernel, (_unbounded_inputs(kernel, seed) for seed in range(6)))
