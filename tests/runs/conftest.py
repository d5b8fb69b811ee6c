import os

import psutil
import pytest

from tests.plugin.installation import add_site_directory, install_distribution
from tests.runs.helpers import has_exited, wait_until
from workbench.runs.run_store import list_runs


@pytest.fixture(scope="session")
def plugin_directory(tmp_path_factory):
    """The site directory in which the studies `toy` and `smoothing` are installed."""
    return install_distribution("working", tmp_path_factory.mktemp("site"))


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch, plugin_directory):
    """An empty workspace, no user kernels, and the plugins in this process and in every child process."""
    monkeypatch.setenv("WORKBENCH_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("JUPYTER_DATA_DIR", str(tmp_path / "jupyter"))
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)  # so that one fit locks all the cores
    monkeypatch.chdir(tmp_path)
    with add_site_directory(plugin_directory):
        yield tmp_path / "home"
    for run in list_runs():
        if (run.get_status().process or {}).get("pid") != os.getpid():
            run.cancel()


@pytest.fixture
def broken_plugin(workspace, tmp_path_factory):
    """The study `broken`, whose entry point fails to import."""
    with add_site_directory(install_distribution("broken", tmp_path_factory.mktemp("site"))):
        yield


@pytest.fixture
def no_leaked_processes():
    """Fail if the test leaves a child process running."""
    existing = set(psutil.Process().children(recursive=True))
    yield
    wait_until(lambda: all(map(has_exited, set(psutil.Process().children(recursive=True)) - existing)), 10)
