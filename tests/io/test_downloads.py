"""`workbench data fetch`, against a local server of mocks."""

import hashlib
import json
import re
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
import scipy.io
from click.testing import CliRunner

import workbench as wb
from tests.io.writers import make_cell_array, write_text
from workbench.commands.main import main
from workbench.core.errors import WorkbenchError
from workbench.io import downloads


@pytest.fixture
def mirror(tmp_path, monkeypatch):
    """Yield the served directory, a function that fetches from it, and the requested paths."""
    served_directory, requests = tmp_path / "served", []
    for subject, header in {"sub-01": [1, 2, 4], "sub-02": [1, 3, 4]}.items():
        (directory := served_directory / "studyforrest" / subject / "shen_fconn").mkdir(parents=True)
        rows = np.random.default_rng(0).normal(size=(5, 3))
        write_text(directory / f"{subject}_task-avmovie_run-1_bold.csv", [header, *rows])
    (served_directory / "linear-track").mkdir()
    spikes = make_cell_array(
        [make_cell_array([{"time": [0.5, 0.55]}, []]), [], make_cell_array([{"time": []}, {"time": [0.75]}])]
    )
    scipy.io.savemat(served_directory / "linear-track" / "spikes.mat", {"spikes": spikes})
    for name in downloads.DOWNLOADS:
        files = (served_directory / name).rglob("*.*")
        checksums = [
            (hashlib.sha256(f.read_bytes()).hexdigest(), f.relative_to(served_directory / name))
            for f in files
        ]
        write_text(tmp_path / f"{name}.txt", checksums, "  ")
    monkeypatch.setattr(downloads, "_CHECKSUM_DIRECTORY", tmp_path)
    monkeypatch.setenv("WORKBENCH_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")

    class Handler(SimpleHTTPRequestHandler):
        def __init__(self, *request):
            super().__init__(*request, directory=served_directory)

        def log_message(self, *_):
            requests.append(self.path)

    def fetch(name):
        url = f"http://127.0.0.1:{server.server_port}/{name}"
        return CliRunner().invoke(main, ["data", "fetch", name, "--mirror", url])

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield served_directory, fetch, requests
        server.shutdown()


def test_studyforrest_opens_by_name_after_a_fetch(mirror):
    _, fetch, requests = mirror
    with pytest.raises(WorkbenchError, match="workbench data fetch studyforrest"):
        wb.load("studyforrest")
    assert fetch("studyforrest").exit_code == fetch("studyforrest").exit_code == 0
    assert len(requests) == 2
    recording = wb.load("studyforrest")
    assert recording["signal"].isnull().all("time").values.tolist() == [[0, 0, 1, 0], [0, 1, 0, 0]]
    assert recording["time"].values.tolist() == [0, 2, 4, 6, 8]
    assert "PDDL" in recording.attrs["credit"]
    assert sorted(json.loads(recording.attrs["manifest"]).values()) == sorted(
        downloads.read_checksums("studyforrest").values()
    )


def test_linear_track_is_spike_times(mirror):
    assert "bin_width=" in mirror[1]("linear-track").output
    assert wb.load("linear-track", bin_width=0.1)["signal"].values.tolist() == [[[2, 0], [0, 0], [0, 1]]]


@pytest.mark.parametrize(("failure", "message"), [("altered", "SHA256"), ("absent", "could not download")])
def test_failed_download_is_discarded(mirror, failure, message):
    served_directory, fetch, _ = mirror
    path = served_directory / "linear-track" / "spikes.mat"
    path.write_text("other") if failure == "altered" else path.unlink()
    outcome = fetch("linear-track")
    assert (outcome.exit_code, message in outcome.output) == (1, True)
    assert not downloads.is_fetched("linear-track")


def test_every_file_has_a_checksum():
    checksums = {name: downloads.read_checksums(name) for name in downloads.DOWNLOADS}
    assert {name: len(files) for name, files in checksums.items()} == {
        "studyforrest": 15 * 8,
        "linear-track": 1,
    }
    assert all(
        re.fullmatch("[0-9a-f]{64}", digest) for files in checksums.values() for digest in files.values()
    )
