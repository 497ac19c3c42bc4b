import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, Phase, settings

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
