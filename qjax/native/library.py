"""Builds the kernels for this processor the first time that they are needed, and registers them with XLA.

They are built here and not when qjax is installed, since they must fit the headers of the jaxlib in use.
"""

import ctypes
import hashlib
import os
import platform
import shlex
import subprocess
import tempfile
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

import jax
import jaxlib
import platformdirs

from qjax.errors import unknown, warn

SETTING = "QJAX_KERNELS"
SOURCE = Path(__file__).parent / "source"
# The compiler's flags for each vector path, from the fastest down.
PATHS = {
    "avx512-vnni": ("-mavx512bw", "-mavx512vl", "-mavx512vnni"),
    "avx-vnni": ("-mavx2", "-mavxvnni"),
    "avx512": ("-mavx512bw", "-mavx512vl"),
    "avx2": ("-mavx2",),
    "neon-dot": ("-march=armv8.2-a+dotprod",),
}
# Sums wrap as XLA's do, and no product is fused with a sum.
FLAGS = ("-std=c++17", "-O3", "-fwrapv", "-ffp-contract=off", "-fno-strict-aliasing")


class Kernels(NamedTuple):
    """The vector path in use, or else None and the reason."""

    path: str | None
    reason: str = ""

    @property
    def target(self) -> str:
        """Programs in JAX's cache on disk name their kernels, so each version has its own name."""
        return f"qjax_{_digest()}"


@cache
def kernels() -> Kernels:
    """Decided once in a process, since compiled programs keep what they were traced with."""
    wanted = os.environ.get(SETTING) or "auto"
    if wanted not in (known := ("auto", "xla", *PATHS)):
        raise unknown(f"value of {SETTING}:", wanted, known)
    if wanted == "xla":
        return Kernels(None, f"{SETTING} is xla")
    try:
        found = processor_paths()
        path = next((name for name in found if wanted in ("auto", name)), None)
        if path is None:
            return Kernels(None, f"this processor lacks {', '.join(PATHS) if wanted == 'auto' else wanted}")
        handler = _load("handler", (*PATHS[path], "-isystem", jax.ffi.include_dir())).qjax_call
    except OSError as error:
        return Kernels(None, f"they need a C++ compiler, which CXX may name ({error})")
    except subprocess.CalledProcessError as error:
        cause = next((line for line in error.stderr.splitlines() if "error" in line), error)
        warn(f"The native kernels did not compile ({cause}), so XLA runs. Set {SETTING}=xla to accept that.")
        return Kernels(None, f"they did not compile ({cause})")
    jax.ffi.register_ffi_target(Kernels(path).target, jax.ffi.pycapsule(handler), platform="cpu")
    return Kernels(path)


def processor_paths() -> list[str]:
    bits = _load("processor", ()).qjax_paths()
    return [name for place, name in enumerate(PATHS) if bits >> place & 1]


def compiler() -> list[str]:
    return shlex.split(os.environ.get("CXX") or "c++")


def _load(name: str, flags: Sequence[str]) -> ctypes.CDLL:
    """A library is kept beside the package's bytecode, or in the user's cache if that cannot be written."""
    key = hashlib.sha256(repr((_digest(), flags, jaxlib.__version__, platform.platform())).encode())
    folders = SOURCE.parent / "__pycache__", platformdirs.user_cache_path("qjax") / "kernels"
    stem = f"{name}-{key.hexdigest()[:16]}"

    def named(library: Path) -> str:  # by its bytes too, since loading a truncated one kills the process
        return f"{stem}-{hashlib.sha256(library.read_bytes()).hexdigest()[:16]}.so"

    kept = (file for folder in folders for file in folder.glob(f"{stem}-*.so"))
    if (file := next((file for file in kept if file.name == named(file)), None)) is None:
        home = folders[not os.access(SOURCE.parent, os.W_OK)]
        home.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=home) as folder:  # others may be building it too
            built = Path(folder, "built.so")
            command = [*compiler(), *FLAGS, *flags, "-shared", "-fPIC", "-fvisibility=hidden"]
            command += [str(SOURCE / f"{name}.cc"), "-o", str(built)]
            subprocess.run(command, check=True, capture_output=True, text=True, errors="replace")
            file = built.replace(home / named(built))
    return ctypes.CDLL(str(file))


@cache
def _digest() -> str:
    sources = (file.read_bytes() for file in sorted(SOURCE.glob("*.*")))
    return hashlib.sha256(b"".join(sources)).hexdigest()[:16]
