"""What every built kernel offers, whatever its target."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from workbench.analysis.work import operations
from workbench.backends.reference import interpret
from workbench.errors import ArgumentError
from workbench.ir.program import Kernel
from workbench.ir.sizes import specialized
from workbench.measure.stopwatch import Measurement, Stopwatch, timer_of
from workbench.pytorch import untraced
from workbench.runtime.arguments import Array, checked_arrays, example_arrays, in_order
from workbench.runtime.arrangement import arrangement_of
from workbench.runtime.sizes import sizes_of_call
from workbench.target import Target


class Executable(ABC):
    """A kernel, built for a target. It takes one array for each parameter, and works in place."""

    def __init__(self, kernel: Kernel, target: Target) -> None:
        self.kernel = kernel
        self.target = target
        #: The loops as their author wrote them, which say what overlapping arguments mean.
        self.original = kernel

    @abstractmethod
    def run(self, arrays: Sequence[Array]) -> None:
        """Run on arrays that are already checked."""

    def sources(self) -> Mapping[str, Callable[[], str]]:
        """The forms that `source` can show."""
        return {}

    def timer(self, arrays: Sequence[Array]) -> Callable[[int], float]:
        """A function that gives the seconds that a number of calls take."""
        return timer_of(lambda: self.run(arrays))

    def checked(self, given: Sequence[Any]) -> list[Array]:
        return checked_arrays(self.kernel, given)

    @contextmanager
    def dense(self, arrays: Sequence[Array]) -> Iterator[list[Array]]:
        """For a target with memory of its own: separate dense arrays, whose results go back."""
        sources = dict(arrangement_of(self.kernel, self.original, arrays).pairs)
        copies = [
            array if array.flags.c_contiguous and n not in sources else array.copy()
            for n, array in enumerate(arrays)
        ]
        yield copies
        for param, array, copy in zip(self.kernel.params, arrays, copies, strict=True):
            if copy is not array and param in self.kernel.outputs:
                array[...] = copy

    @untraced
    def __call__(self, *arrays: Any, **named: Any) -> Any:
        self.run(self.checked(in_order(self.kernel, arrays, named)))

    def __getitem__(self, name: str) -> Executable:
        return ExecutableModule({self.kernel.name: self})[name]

    def arrays_to_try(self, given: Sequence[Any], sizes: Mapping[str, Any] | None) -> list[Array]:
        """The given arguments, or else random ones at some sizes."""
        if given and sizes:
            raise ArgumentError("The arguments tell the sizes. Give them or `sizes`, not both.")
        if given:
            return self.checked(in_order(self.kernel, given, {}))
        return example_arrays(self.kernel, sizes=sizes)

    def measure(
        self, *arrays: Any, seconds: float = 0.1, sizes: Mapping[str, Any] | None = None
    ) -> Measurement:
        """Time a call, in about `seconds` in all: on the given arrays, or else on random ones.

        `sizes` are the open sizes of the random ones.
        """
        given = self.arrays_to_try(arrays, sizes)
        work = operations(specialized(self.kernel, sizes_of_call(self.kernel, given)))
        return Stopwatch(self.timer(given)).measure(seconds, operations=work)

    def source(self, form: str | None = None) -> str:
        """The generated code, such as "lowered", "llvm" or "asm"."""
        forms = {**self.sources(), "kernel": self.kernel.script}
        form = form or next(iter(forms))
        if form not in forms:
            raise ArgumentError(
                f"A build for {self.target.kind} has no source {form!r}. "
                f"It has: {', '.join(forms)}."
            )
        return forms[form]()

    def __repr__(self) -> str:
        params = ", ".join(param.name for param in self.kernel.params)
        return f"<{self.kernel.name}({params}), built for {self.target.kind}>"


class Interpreted(Executable):
    """The target "reference"."""

    def run(self, arrays: Sequence[Array]) -> None:
        with self.dense(arrays) as copies:
            interpret(specialized(self.kernel, sizes_of_call(self.kernel, arrays)), copies)


class ExecutableModule(Mapping[str, Executable]):
    """Several built kernels: `run["a"](...)`."""

    def __init__(self, built: Mapping[str, Executable]) -> None:
        self._built = dict(built)

    def __getitem__(self, name: str) -> Executable:
        if name not in self._built:
            raise ArgumentError(f"No kernel is called {name!r}. There are: {', '.join(self)}.")
        return self._built[name]

    def __contains__(self, name: object) -> bool:
        return name in self._built

    def __iter__(self) -> Iterator[str]:
        return iter(self._built)

    def __len__(self) -> int:
        return len(self._built)

    def _main(self) -> Executable:
        if "main" not in self:
            raise ArgumentError(
                f"This module has several kernels: {', '.join(self)}. "
                f"Choose one, as in run[{next(iter(self))!r}]."
            )
        return self["main"]

    @untraced
    def __call__(self, *arrays: Any, **named: Any) -> Any:
        return self._main()(*arrays, **named)

    def measure(
        self, *arrays: Any, seconds: float = 0.1, sizes: Mapping[str, Any] | None = None
    ) -> Measurement:
        return self._main().measure(*arrays, seconds=seconds, sizes=sizes)

    def source(self, form: str | None = None) -> str:
        return "\n".join(each.source(form) for each in self.values())

    def __repr__(self) -> str:
        return "\n".join(map(repr, self.values()))
