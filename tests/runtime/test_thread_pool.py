import os
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import workbench as wb
from tests.proof.examples import scheduled

# Each thread needs a row of T of its own, too large for the stack.
TEXT = """
def mirror(A: i32[37, 2000], C: i32[37, 2000]):
    T: i32[2000]
    for i in range(37):
        for j in range(2000):
            T[j] = A[i, j] + 1
        for k in range(2000):
            C[i, k] = T[1999 - k]
"""

PRELUDE = f"""
import os, numpy as np, workbench as wb

def built(target="cpu"):
    sch = wb.Schedule(wb.parse({TEXT!r}))
    sch.parallel("i")
    return wb.build(sch, target)

def is_right(run):
    a = np.arange(37 * 2000, dtype=np.int32).reshape(37, 2000)
    c = np.zeros_like(a)
    run(a, c)
    return np.array_equal(c, a[:, ::-1] + 1)

def threads():
    return set(map(int, os.listdir("/proc/self/task")))
"""

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="counts threads through /proc")


def in_new_process(code):
    command = [sys.executable, "-c", PRELUDE + textwrap.dedent(code)]
    environment = {**os.environ, "OPENBLAS_NUM_THREADS": "1"}
    done = subprocess.run(command, capture_output=True, text=True, timeout=300, env=environment)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("threads", [1, 3, 50])
def test_calls_and_builds_from_several_python_threads(threads):
    target = wb.Target("cpu", threads=threads)
    shared = wb.build(scheduled(TEXT, "parallel('i')"), target)

    def work(number):
        run = shared if number % 2 else wb.build(scheduled(TEXT, "parallel('i')"), target)
        source = np.random.default_rng(number).integers(0, 99, (37, 2000), np.int32)
        for _ in range(20):
            out = np.zeros_like(source)
            run(source, out)
            assert np.array_equal(out, source[:, ::-1] + 1)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))


@on_linux
def test_workers_persist_and_keep_to_the_affinity_mask():
    in_new_process("""
        allowed = {min(os.sched_getaffinity(0))}
        os.sched_setaffinity(0, allowed)
        before = threads()
        assert wb.Target("cpu").threads == 1 and is_right(built()) and threads() == before
        run = built(wb.Target("cpu", threads=3))
        assert is_right(run)
        workers = threads() - before
        assert len(workers) == 2 and all(os.sched_getaffinity(x) == allowed for x in workers)
        assert is_right(run) and threads() - before == workers
    """)


@on_linux
def test_a_forked_child_gets_a_pool_of_its_own():
    in_new_process("""
        run = built(wb.Target("cpu", threads=3))
        assert is_right(run)
        if (child := os.fork()) == 0:
            os._exit(0 if is_right(run) and len(threads()) == 3 and is_right(built()) else 1)
        assert os.waitpid(child, 0)[1] == 0 and is_right(run)
    """)
