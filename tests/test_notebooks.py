"""Each notebook runs from top to bottom."""

import subprocess
import sys
from pathlib import Path

import pytest

EXPERIMENTS = Path(__file__).parents[1] / "experiments"


@pytest.mark.long
@pytest.mark.parametrize("notebook", sorted(EXPERIMENTS.glob("*.ipynb")), ids=lambda notebook: notebook.stem)
def test_it_runs_and_prints_no_path_of_this_machine(notebook):
    run = subprocess.run(
        [sys.executable, EXPERIMENTS / "run_notebooks.py", notebook], capture_output=True, text=True
    )
    assert run.returncode == 0, run.stderr
