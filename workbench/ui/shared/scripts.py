"""Schedules as Python that runs when it is pasted into the user's notebook.

A script calls things what the user calls them, spells out what has no name, and assigns to no
variable that holds something else.
"""

from __future__ import annotations

import builtins
import dataclasses
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from itertools import islice
from types import ModuleType
from typing import Any, NamedTuple

from workbench.ir.printer import literal
from workbench.ir.program import Kernel, Module
from workbench.ir.tree import fresh_name, identifier
from workbench.schedule.handles import Output
from workbench.schedule.schedule import Schedule
from workbench.schedule.trace import python_text
from workbench.target import Target
from workbench.ui.shared import notebook

#: How far to look into a list or dict, since one may be huge.
_ITEMS = 64


class ModelTask(NamedTuple):
    """Where in a model a kernel is from."""

    model: object
    name: str
    target: Target
    tuning_list: Any = None


class Names:
    """The user's variables, as they are now. With `variables={}`, a script stands alone.

    A script reads only those that are `usable`: a cell cannot count on the cells below it.
    """

    def __init__(
        self, variables: Mapping[str, Any] | None = None, usable: Container[str] | None = None
    ) -> None:
        self._variables = notebook.variables() if variables is None else variables
        self._usable = {k: x for k, x in self._variables.items() if usable is None or k in usable}
        package = self._find(lambda x: type(x) is ModuleType and x.__name__ == "workbench")
        self._package = package or self._free("wb")
        self._import = "" if package else f"import workbench as {self._package}\n"

    def _expressions(self) -> Iterator[tuple[str, Any]]:
        """Each variable, and then what those hold."""
        yield from self._usable.items()
        for name, value in self._usable.items():
            if type(value) in (dict, Module):
                items = islice(value.items(), _ITEMS if type(value) is dict else None)
                yield from ((f"{name}[{literal(k)}]", x) for k, x in list(items) if type(k) is str)
            elif type(value) in (list, tuple):
                yield from ((f"{name}[{n}]", each) for n, each in enumerate(value[:_ITEMS]))

    def _find(self, is_wanted: Callable[[Any], bool]) -> str:
        """The first expression whose value is wanted, or ""."""
        return next((text for text, value in self._expressions() if is_wanted(value)), "")

    def of(self, value: object) -> str:
        """An expression for this very object, or ""."""
        return self._find(lambda each: each is value)

    def _free(self, wanted: str, spare: type | None = None) -> str:
        """A name like `wanted` that is unused, or holds a value of the type `spare`."""
        return fresh_name(wanted, [k for k, x in self._variables.items() if type(x) is not spare])

    def _program(self, module: Module) -> str:
        if found := self._find(lambda x: type(x) in (Kernel, Module) and module == x):
            return found
        parts = {name: self._kernel_but_for_its_name(kernel) for name, kernel in module.items()}
        if all(parts.values()):
            listed = ", ".join(f"{literal(name)}: {each}" for name, each in parts.items())
            return f"{self._package}.Module({{{listed}}})"
        text = module.script()
        quoted = repr(text) if "\\" in text or "'''" in text else f"'''\n{text}'''"
        return f"{self._package}.parse({quoted})"

    def _kernel_but_for_its_name(self, kernel: Kernel) -> str:
        return self._find(
            lambda x: type(x) is Kernel and dataclasses.replace(x, name=kernel.name) == kernel
        )

    def _variable_for(self, sch: Schedule) -> str:
        """The schedule's own name; else one that is free, or holds another of the same program."""
        if (own := self.of(sch)).isidentifier():
            return own
        original = sch.original
        taken = {
            name
            for name, value in self._variables.items()
            if type(value) is not Schedule or value.original != original
        }
        return fresh_name("sch", taken)

    def _cut(self, task: ModelTask) -> str:
        """The arguments that say how a model is cut into tasks."""
        target, text = task.target, ""
        if target != Target(target.kind):
            given = ", ".join(map(literal, (target.kind, target.threads, target.arch)))
            given += "" if target.online_softmax else ", online_softmax=False"
            text = f", target={self._package}.Target({given})"
        elif target.kind != "cpu":
            text = f", target={literal(target.kind)}"
        return text + (f", tuning_list={literal(task.tuning_list)}" if task.tuning_list else "")

    def _steps(self, sch: Schedule, variable: str, task: ModelTask | None, live: str) -> str:
        model = self.of(task.model) if task else ""
        if task and model:
            program = f"{model}.task({literal(task.name)}{self._cut(task)}).kernel"
            ending = f"{model}.use({literal(task.name)}, {variable}{self._cut(task)})\n"
        else:
            program, ending = self._program(sch.original), ""
        fresh = f"{self._package}.Schedule({program})"
        opening = f"{variable} = {live or fresh}\n" if live != variable else ""
        if live:
            opening += f"{variable}.restore({fresh}.state)  # Back to the plain loops.\n"
        # What an earlier script has assigned may be assigned again.
        taken = {name for name, value in self._variables.items() if not isinstance(value, Output)}
        taken |= {self._package, *vars(builtins)}
        return opening + python_text(sch.trace, variable, taken) + ending

    def script(self, sch: Schedule, task: ModelTask | None = None, live: str = "") -> str:
        """Code that makes a schedule like `sch`, and for a task, gives it to the model.

        `live` is an expression for a schedule to take the steps on, in place of a new one.
        """
        return self._import + self._steps(sch, self._variable_for(sch), task, live)

    def model_script(self, tasks: Iterable[tuple[Schedule, ModelTask]]) -> str:
        """Code that gives a model a schedule for each of some tasks."""
        parts = [
            self._steps(sch, self._free(identifier(f"{task.name}_sch"), Schedule), task, "")
            for sch, task in tasks
        ]
        return self._import + "\n".join(parts)
