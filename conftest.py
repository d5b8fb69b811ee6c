"""Options and fixtures that the tests and the notebooks share."""

import gc
import os
import tempfile
from pathlib import Path

import pytest
from hypothesis import settings

# Test processes share the cores, and BLAS and torch threads that wait by spinning then run ten times slower.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
os.environ.setdefault("MKL_NUM_THREADS", "1")

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")

pytest_plugins = ["tests.browser", "tests.devices"]


def pytest_addoption(parser):
    parser.addoption(
        "--recordings", type=Path, help="directory of real recordings, for the checks that need them"
    )


def pytest_configure(config):
    home = tempfile.TemporaryDirectory(prefix="workbench-home-", ignore_cleanup_errors=True)
    config.add_cleanup(home.cleanup)
    # Workers inherit the controller's workspace, and share its cache, so that each example is fitted once.
    if hasattr(config, "workerinput"):
        Path(home.name, "cache").symlink_to(Path(os.environ["WORKBENCH_HOME"], "cache"))
    else:
        Path(home.name, "cache").mkdir(mode=0o700)
    os.environ["WORKBENCH_HOME"] = home.name


def pytest_collection_finish():
    """Keep the imported libraries out of garbage collections."""
    gc.freeze()
    gc.set_threshold(20_000)


def pytest_collectstart(collector):
    if collector.path.suffix == ".ipynb":
        # Plots differ on every run, so the notebooks print their key numbers.
        collector.skip_compare += (
            "text/html",
            "stderr",
            "application/javascript",
            "application/vnd.holoviews_load.v0+json",
            "application/vnd.holoviews_exec.v0+json",
            "application/vnd.bokehjs_load.v0+json",
        )


@pytest.fixture(scope="session")
def recordings(request):
    directory = request.config.getoption("--recordings")
    if directory is None:
        pytest.skip("needs real recordings: pass --recordings=DIRECTORY")
    return directory.resolve()
