"""Calling a function as Python and as a kernel, and comparing all that can be seen."""

import textwrap
import warnings

import numpy as np

import workbench as wb
from tests.frontend.function_fuzzer import run_cell


def copied(value):
    return value.copy("K") if isinstance(value, np.ndarray) else value


def assert_same(actual, expected, note=""):
    if type(expected) in (tuple, list):
        assert type(actual) is type(expected) and len(actual) == len(expected), note
        for pair in zip(actual, expected, strict=True):
            assert_same(*pair, note)
        return
    assert type(actual) is type(expected), f"{type(actual)} for {type(expected)}\n{note}"
    if expected is None or isinstance(expected, str):
        assert actual == expected, note
        return
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), (
        f"{actual.dtype}{actual.shape} for {expected.dtype}{expected.shape}\n{note}"
    )
    if expected.dtype.kind != "f":
        np.testing.assert_array_equal(actual, expected, note)
        return
    tolerance = min(np.finfo(expected.dtype).eps * 1000, 0.01)
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=1.0)
    np.testing.assert_allclose(actual, expected, tolerance, tolerance * scale, err_msg=note)


def outcome(function, arguments, named=None):
    """What a call returns, and its arguments afterwards."""
    given = [copied(each) for each in arguments]
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        return [function(*given, **(named or {})), given]


def agrees(function, *arguments, **named):
    """Check a call of a function as a kernel, and give that kernel."""
    kernel = wb.kernel(function)
    assert_same(outcome(kernel, arguments, named), outcome(function, arguments, named))
    return kernel


def plain(kernel):
    """The function on its loops as they are written, which is sooner built."""

    def run(*arguments, **named):
        typed = kernel.for_arguments(*arguments, **named)
        assert wb.parse(typed.script()) == typed
        return wb.build(typed)(*arguments, **named)

    return run


def function_of(parameters, body):
    text = f"import numpy as np\ndef f({parameters}):\n" + textwrap.indent(body, "    ") + "\n"
    return run_cell(text, f"<{hash(text)}>")["f"]


def numbers(*shape, dtype=np.float64):
    return np.random.default_rng(shape).uniform(-9, 9, shape).astype(dtype)
