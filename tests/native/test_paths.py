"""Every vector path gives XLA's bits, under the address sanitizer or, for another processor, in QEMU."""

import platform
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

from qjax.native import library
from tests.conftest import skip_outside_ci
from tests.native.cases import all_cases

DRIVER = Path(__file__).with_name("driver.cc")


@pytest.fixture(scope="module")
def cases():
    return list(all_cases())


def listed(arrays):
    sized = (np.int64(x.nbytes).tobytes() + x.tobytes() for x in arrays)
    return np.int64(len(arrays)).tobytes() + b"".join(sized)


def commands(path):
    """The start of the one that compiles a path, and of the one that runs it."""
    if path in library.processor_paths():
        return [*library.compiler(), "-O1", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"], []
    if path == "neon-dot" and platform.machine() == "x86_64":
        if not (shutil.which("aarch64-linux-gnu-g++") and shutil.which("qemu-aarch64")):
            skip_outside_ci("needs g++-aarch64-linux-gnu and qemu-user")
        return ["aarch64-linux-gnu-g++", "-static"], ["qemu-aarch64", "-cpu", "max"]
    pytest.skip(f"needs a processor with {path}, which QEMU does not emulate")


@pytest.mark.long
@pytest.mark.parametrize("path", library.PATHS)
def test_it_equals_xla(path, cases, tmp_path):
    (compiler, *flags), emulator = commands(path)
    flags = *library.FLAGS, *flags, *library.PATHS[path], "-pthread", "-I", library.SOURCE
    subprocess.run([compiler, *flags, DRIVER, "-o", tmp_path / "driver"], check=True)
    calls = b"".join(
        listed(case.operands) + listed([~y.view(np.uint8) for y in case.expected]) for case in cases
    )
    results = subprocess.run(
        [*emulator, tmp_path / "driver"], input=calls, stdout=subprocess.PIPE, check=True
    ).stdout
    for case in cases:
        for expected in case.expected:
            found, results = np.frombuffer(results, expected.dtype, expected.size), results[expected.nbytes :]
            np.testing.assert_array_equal(found.reshape(expected.shape), expected, case.label)
