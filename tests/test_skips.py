"""In CI, a test that skips has failed, unless it needs what CI cannot have."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.conftest import failed_if_skipped

ROOT = Path(__file__).parents[1]
TESTS = """
import pytest

def test_import(): pytest.importorskip("a_package_that_is_absent")

@pytest.mark.skipif(True, reason="too slow")
def test_marked(): pass

@pytest.mark.skipif(True, reason="needs a GPU")
def test_device(): pass
"""


@pytest.mark.long
def test_in_ci_only_the_listed_reasons_skip(tmp_path, monkeypatch):
    (tmp_path / "test_each.py").write_text(TESTS)
    (tmp_path / "test_whole.py").write_text("import pytest\npytest.importorskip('a_package_that_is_absent')")
    monkeypatch.setenv("CI", "true")
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    command = [sys.executable, "-m", "pytest", "-p", "tests.conftest", "--continue-on-collection-errors"]
    run = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert "1 failed, 1 skipped, 2 errors" in run.stdout, run.stdout + run.stderr


def test_elsewhere_any_reason_skips(monkeypatch):
    monkeypatch.delenv("CI", raising=False)
    report = pytest.CollectReport("test_whole.py", "skipped", ("test_whole.py", 1, "Skipped: too slow"), [])
    assert failed_if_skipped(report).skipped
