"""`wb.explore`: the widget that suits a program."""

from collections.abc import Mapping
from typing import Any, cast

from workbench.errors import ArgumentError
from workbench.target import Target
from workbench.tuner.model_protocol import ModelLike
from workbench.ui.explorer import Explorer


def explore(
    program: object,
    baseline: object = None,
    target: Target | str = "cpu",
    sizes: Mapping[str, Any] | None = None,
    *,
    coach: bool | str = True,
) -> Any:
    """A widget in which to schedule a kernel or module by clicking. Its `.schedule` is live.

    Given a `Schedule`, it works on that very schedule. Each step is built for `target`, checked
    and timed in the background. `baseline` is what to compare the times with: a function of the
    kernel's arrays, a schedule, a time in seconds, or a dict of those by name. By default it is
    numpy, where numpy has a direct way to do the same work.

    Open sizes stay open in the schedule. It is checked and timed at `sizes`, or else at usual
    ones, and the widget can change them. `sizes` may give the values of scalars too.

    With `coach="hints"`, the coach says where the time goes and why, but gives no steps. With
    `coach=False` it says nothing.

    For a model, it gives the table of its tasks.
    """
    if isinstance(program, ModelLike):
        if sizes is not None:
            raise ArgumentError("A model takes its sizes when it is loaded: load_onnx(shapes=...).")
        from workbench.ui.model_table import ModelTable  # It loads the model importer.

        return ModelTable(cast(Any, program), target)
    return Explorer(program, baseline, target, sizes, coach=coach)
