"""Run ONNX's own backend node tests through `workbench.onnx_backend`, and count the outcomes.

    python benchmarks/onnx_conformance.py [--match REGEX] [--every N] [--target cpu]

A test is in scope if all its operators are supported and all its tensors have supported types.
"""

import argparse
import collections
import re
import sys
import warnings

import numpy as np
from onnx.backend.test.loader import load_model_tests
from onnx.backend.test.runner import Runner

from workbench import onnx_backend
from workbench.ir.dtypes import find_dtype
from workbench.models.graph import NARROW, UnsupportedError


def node_tests():
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        return sorted(load_model_tests(kind="node"), key=lambda case: case.name)


def in_scope(case):
    tensors = [each for data in case.data_sets for part in data for each in part]
    quantizes = any("uantizeLinear" in node.op_type for node in case.model.graph.node)

    def is_quantized(array):
        return quantizes and array.dtype.name in NARROW

    return onnx_backend.is_compatible(case.model) and all(
        isinstance(each, np.ndarray | np.generic) and (find_dtype(each.dtype) or is_quantized(each))
        for each in map(as_array, tensors)
    )


def as_array(value):
    from onnx import TensorProto, numpy_helper

    return numpy_helper.to_array(value) if isinstance(value, TensorProto) else value


def run_case(case, target="cpu"):
    prepared = onnx_backend.prepare(case.model, target=target)
    for inputs, expected in case.data_sets:
        outputs = prepared.run([as_array(each) for each in inputs])
        expected = [np.asarray(as_array(each)) for each in expected]
        Runner.assert_similar_outputs(expected, outputs, case.rtol, case.atol)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--match", default="", help="only tests whose name matches")
    parser.add_argument("--every", type=int, default=1, help="only every Nth test")
    parser.add_argument("--target", default="cpu")
    options = parser.parse_args()
    cases = [case for case in node_tests() if re.search(options.match, case.name)]
    counts = collections.Counter()
    for case in cases[:: options.every]:
        outcome = "passed" if in_scope(case) else "out of scope"
        try:
            if outcome == "passed":
                run_case(case, options.target)
        except Exception as error:
            outcome = "refused" if isinstance(error, UnsupportedError) else "failed"
            reason = " ".join(str(error).split())[:240]
            print(f"{outcome} {case.name}: {type(error).__name__}: {reason}", flush=True)
        counts[outcome] += 1
    print(f"{len(onnx_backend.supported_operators())} operator types; {counts.total()} tests")
    for outcome in ("passed", "failed", "refused", "out of scope"):
        print(f"{outcome:>14} {counts[outcome]:5}")
    return bool(counts["failed"])


if __name__ == "__main__":
    sys.exit(main())
