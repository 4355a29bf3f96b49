"""Linking exported code into a small C program, and running that on numpy arrays."""

import shutil
import subprocess

import numpy as np
import pytest

WARNINGS = ["-std=c99", "-Wall", "-Wextra", "-pedantic", "-Werror"]


def tool(name):
    return shutil.which(name) or pytest.skip(f"{name} is not on PATH")


def command(*words, folder):
    done = subprocess.run(words, cwd=folder, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, f"{words} gave {done.returncode}\n{done.stdout}{done.stderr}"
    return done.stdout


def run_in_c(folder, files, statements, arrays, flags=(), compiler="cc", launcher=()):
    """Run C statements in which a0, a1... are the arrays. Gives `status`, and the arrays after."""
    lines = [f'#include "{name.rsplit(".", 1)[0]}.h"' for name in files]
    lines += ["#include <stdio.h>", "#include <stdlib.h>", "int main(void) {", "int status = 0;"]
    lines.append('FILE *in = fopen("in", "rb"), *out = fopen("out", "wb");')
    for n, array in enumerate(arrays):
        lines.append(f"void* a{n} = malloc({array.nbytes});")
        lines.append(f"if (fread(a{n}, 1, {array.nbytes}, in) != {array.nbytes}) return 1;")
    lines.append(statements)
    lines += [f"fwrite(a{n}, 1, {x.nbytes}, out); free(a{n});" for n, x in enumerate(arrays)]
    lines += ['printf("%d", status);', "return fclose(in) || fclose(out);", "}\n"]
    (folder / "program.c").write_text("\n".join(lines))
    (folder / "in").write_bytes(b"".join(array.tobytes() for array in arrays))
    options = [*WARNINGS, "-O1", *flags, "-lm", "-pthread", "-o", "program"]
    command(tool(compiler), "program.c", *files, *options, folder=folder)
    status = int(command(*launcher, "./program", folder=folder))
    with (folder / "out").open("rb") as file:
        return status, [np.fromfile(file, x.dtype, x.size).reshape(x.shape) for x in arrays]


def call(function, count):
    return f"status = {function}({', '.join(f'a{n}' for n in range(count))});"
