import gc
import os
import re
import zlib
from pathlib import Path

import jax
import pytest
from hypothesis import HealthCheck, Phase, settings

from qjax.native.library import Kernels

# No shrinking: each attempt would compile a program.
settings.register_profile(
    "qjax",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
    phases=[Phase.explicit, Phase.generate],
)
settings.load_profile("qjax")

# Integer code must say what it widens and what it broadcasts, and users may have these on.
jax.config.update("jax_numpy_dtype_promotion", "strict")
jax.config.update("jax_numpy_rank_promotion", "raise")

# Tracing makes millions of objects that stay, which the collector would go over often.
gc.set_threshold(50_000, 20)

# What these check could be broken by the compiler's optimizations, such as fusing a multiply with an add.
OPTIMIZED = (
    "test_exactness",
    "test_float_nodes",
    "test_hazards",
    "test_dynamic",
    "test_notebooks",
    "kernels",
    "schemes",
    "targets",
)


@pytest.fixture(scope="module", autouse=True)
def compile_quickly(request):
    """Most tests spend their time compiling tiny programs. QJAX_OPTIMIZE_ALL=1 runs all as users do."""
    sensitive = request.path.stem in OPTIMIZED or request.path.parent.name in OPTIMIZED
    quickly = not sensitive and not os.environ.get("QJAX_OPTIMIZE_ALL")
    jax.config.update("jax_disable_most_optimizations", quickly)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", str(quickly))  # for child processes
        yield


@pytest.fixture(scope="module", autouse=True)
def release_programs():
    """Each compiled program holds memory mappings, and XLA crashes at Linux's limit of 65,530 a process."""
    yield
    mappings = Path("/proc/self/maps")
    if mappings.exists() and mappings.read_bytes().count(b"\n") > 40_000:
        jax.clear_caches()
        gc.collect()


def pytest_collection_finish():
    gc.freeze()  # all that was imported


# All that CI may lack. Any other skip there, such as for a package that does not import, is a failure.
RIGHT_TO_SKIP = re.compile(r"needs (a GPU|an accelerator|a processor)")


def failed_if_skipped(report):
    if os.environ.get("CI") and report.skipped and not RIGHT_TO_SKIP.search(reason := str(report.longrepr)):
        report.outcome, report.longrepr = "failed", f"No test may skip in CI for this reason. {reason}"
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport():
    return failed_if_skipped((yield))


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_make_collect_report():
    return failed_if_skipped((yield))


@pytest.fixture
def without_native_kernels(monkeypatch):
    """As on any device but the CPU, for what is traced from here on."""
    monkeypatch.setattr("qjax.native.call.kernels", lambda: Kernels(None))


@pytest.fixture
def seed(request):
    """Another in each test and for each of its parameters, and the same in every run."""
    return zlib.crc32(request.node.name.encode())


def skip_outside_ci(reason):
    """CI has every outside resource, so a test that cannot find one there has failed."""
    if os.environ.get("CI"):
        pytest.fail(reason)
    pytest.skip(reason)


@pytest.fixture(scope="session")
def shared_data():
    """The folder of third-party models and evaluation data, which is not part of the project."""
    folder = Path(os.environ.get("QJAX_DATA", Path(__file__).parents[2] / "shared" / "data"))
    if not folder.is_dir():
        skip_outside_ci("needs outside models and data: set QJAX_DATA to their folder")
    return folder
