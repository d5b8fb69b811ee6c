import shutil
import signal
import zipfile
from pathlib import Path

import numpy as np
import pytest
import xarray as xr
from click.testing import CliRunner

import workbench as wb
from tests.runs.helpers import spawn_command, wait_until
from tests.spikes.test_format1 import build_recording
from workbench.commands import compress as compress_command
from workbench.commands.main import main
from workbench.core.paths import PARTIAL_FILE_PATTERN, get_workspace_directory
from workbench.core.progress import Progress
from workbench.spikes import Reader, Writer, compress, decode, decompress, encode

STEPS = np.arange(20_000)


@pytest.fixture(autouse=True)
def use_empty_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run_command(*arguments, expect_failure=False):
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == expect_failure, result.output
    return result.output


def assert_recordings_equal(restored, original):
    xr.testing.assert_identical(restored.drop_attrs(deep=False), original.drop_attrs(deep=False))
    assert restored["signal"].dtype == original["signal"].dtype


@pytest.mark.parametrize("streamed", [False, True])
def test_the_commands_keep_trials_names_times_and_behaviour(streamed, monkeypatch):
    if streamed:
        monkeypatch.setattr(compress_command, "_MAX_IN_MEMORY_BYTES", 0)
        monkeypatch.setattr(compress_command, "_CHUNK_BYTES", 100)
    wb.save(build_recording(), "reach.nc")
    assert "includes behaviour" in run_command("compress", "reach.nc")
    assert "reach-2.nc" in run_command("decompress", "reach.spk")
    assert_recordings_equal(wb.load("reach-2.nc"), wb.load("reach.nc"))
    assert wb.load("reach-2.nc").attrs["credit"] == "Made up."
    run_command("compress", "reach.nc", "--counts-only")
    assert_recordings_equal(decompress("reach-2.spk"), wb.load("reach.nc").drop_vars("behaviour"))


def test_spike_times_need_a_bin_width_and_decompress_to_csv():
    Path("times.csv").write_text("unit,time\na,0.011\nb,0.012\na,0.013\nb,0.045\n")
    assert "bin_width" in run_command("compress", "times.csv", expect_failure=True).replace("-", "_")
    run_command("compress", "times.csv", "--bin-width", 0.02)
    with Path("times.spk").open("rb") as file:
        reader = Reader(file)
    assert (reader.shape, reader.channel_names, reader.bin_width) == ((3, 2), ["a", "b"], 0.02)
    run_command("decompress", "times.spk", "--out", "counts.csv")
    assert Path("counts.csv").read_text().split() == ["time,a,b", "0.0,2,1", "0.02,0,0", "0.04,0,1"]


@pytest.mark.parametrize("dtype", [bool, np.uint64, np.float64])
@pytest.mark.parametrize("shape", [(40,), (40, 3), (2, 40, 3)])
def test_encoded_bytes_decompress_as_files(shape, dtype):
    counts = np.random.default_rng(0).poisson(0.5, shape).astype(dtype)
    Path("a.spk").write_bytes(encode(counts, bin_width=0.5))
    run_command("decompress", "a.spk", "-o", "a.npy")
    np.testing.assert_array_equal(np.load("a.npy"), counts, strict=True)
    run_command("decompress", "a.spk")
    restored = wb.load("a.nc")
    np.testing.assert_array_equal(restored["signal"].values.reshape(shape), counts, strict=True)
    assert restored["time"][-1] == 19.5


def test_outputs_need_overwrite_and_never_replace_the_input():
    wb.save(build_recording(), "original.nc")
    run_command("compress", "original.nc")
    Path("link.nc").symlink_to("original.spk")
    before = {path: path.read_bytes() for path in Path().iterdir()}
    for arguments, message in [
        (("compress", "original.nc", "--out", "original.spk"), "exists"),
        (("compress", "original.nc", "--out", "original.nc", "--overwrite"), "is the input"),
        (("decompress", "original.spk", "--out", "original.nc"), "exists"),
        (("decompress", "original.spk", "--out", "link.nc", "--overwrite"), "is the input"),
        (("decompress", "original.spk", "--out", "original.xyz"), "must end in"),
        (("decompress", "original.nc"), "not compressed spikes"),
        (("decompress", "absent.spk"), "there is no file"),
        (("compress", "resting-fmri", "--out", "original.spk", "--overwrite"), "whole numbers"),
        (("compress", "reaching"), "trial 0, time 0.6, channel unit 1 is missing"),
    ]:
        assert message in run_command(*arguments, expect_failure=True)
        assert {path: path.read_bytes() for path in Path().iterdir()} == before
    run_command("compress", "grasshopper", "--out", "original.spk", "--overwrite")
    assert_recordings_equal(decompress("original.spk"), wb.load("grasshopper"))


def test_no_file_of_an_input_directory_or_archive_is_replaced(tmp_path, monkeypatch):
    monkeypatch.setenv("WORKBENCH_HOME", str(tmp_path / "home"))
    Path("ks").mkdir()
    np.save("ks/spike_times.npy", np.arange(0, 30_000, 100, "u8"))
    np.save("linked.npy", np.arange(300) % 5)
    Path("ks/spike_clusters.npy").symlink_to("../linked.npy")
    Path("ks/params.py").write_text("sample_rate = 30000.\n")
    np.save("ks/amplitudes.npy", np.ones(300))
    with zipfile.ZipFile("ks.zip", "w") as archive:
        for path in Path("ks").iterdir():
            archive.write(path)
    wb.load("ks.zip", bin_width=0.01)
    (unpacked_path,) = get_workspace_directory("unpacked").rglob("amplitudes.npy")
    targets = [("ks", path) for path in (*Path("ks").iterdir(), Path("linked.npy"))]
    for source, target in [*targets, ("ks.zip", Path("ks.zip")), ("ks.zip", unpacked_path)]:
        content = target.read_bytes()
        arguments = "compress", source, "--bin-width", 0.01, "--out", target, "--overwrite"
        assert "the input" in run_command(*arguments, expect_failure=True)
        assert target.read_bytes() == content
    for _ in range(2):
        run_command("compress", "ks", "--bin-width", 0.01, "--out", "ks/counts.spk", "--overwrite")


def test_of_two_concurrent_writers_to_one_path_the_second_fails():
    first_counts = np.eye(3, dtype="u1")
    with pytest.raises(wb.WorkbenchError, match=r"same\.spk exists"):
        compress(
            2 * first_counts, "same.spk", progress=Progress(lambda _: compress(first_counts, "same.spk"))
        )
    np.testing.assert_array_equal(decompress("same.spk")["signal"][0], first_counts)
    assert list(Path().iterdir()) == [Path("same.spk")]


def test_sigterm_leaves_no_partial_file():
    np.save("counts.npy", np.random.default_rng(0).random((150_000, 100), "f4") < 0.1)
    process = spawn_command("compress", "counts.npy")
    wait_until(lambda: list(Path().glob(PARTIAL_FILE_PATTERN)))
    process.terminate()
    output = process.communicate()[0]
    assert process.returncode == -signal.SIGTERM, output
    assert list(Path().iterdir()) == [Path("counts.npy")]


@pytest.mark.filterwarnings("ignore:.*incomplete")
def test_an_incomplete_file_decompresses_with_a_note():
    with pytest.raises(KeyboardInterrupt), Path("live.spk").open("wb") as file, Writer(file, 3) as writer:
        writer.write(np.eye(3))
        raise KeyboardInterrupt
    assert "interrupted after 3 steps" in run_command("decompress", "live.spk")
    for path in ("live.spk", "live.nc"):
        assert "incomplete" in wb.load(path).attrs["notes"]
        np.testing.assert_array_equal(wb.load(path)["signal"][0], np.eye(3))


def test_a_full_disk_is_reported_in_bytes(monkeypatch):
    compress(np.eye(100, dtype="u1"), "a.spk")
    usage = shutil.disk_usage(".")._replace(free=4096)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    output = run_command("decompress", "a.spk", expect_failure=True)
    assert "need 10,000 bytes" in output
    assert "4,096 bytes free" in output


def test_a_truncated_file_leaves_no_output():
    Path("truncated.spk").write_bytes(encode(np.eye(9))[:-1])
    assert "truncated" in run_command("decompress", "truncated.spk", expect_failure=True)
    assert list(Path().iterdir()) == [Path("truncated.spk")]


@pytest.mark.parametrize(
    ("time", "max_bytes"),
    [
        (STEPS, 200),
        (STEPS * 0.001, 200),
        (3.25 + STEPS / 30_000, 200),
        ((STEPS * 0.02).astype(np.float32), 200),
        (np.round(4397002 * 0.001 + 0.001 * STEPS, 12), 200),
        (np.linspace(-1, 7, len(STEPS)), 200),
        (STEPS + np.random.default_rng(0).uniform(0, 0.01, len(STEPS)), 8 * len(STEPS)),
    ],
)
def test_times_round_trip_exactly_and_regular_grids_are_compact(time, max_bytes):
    original = wb.load(xr.DataArray(np.zeros(len(time), np.uint8), {"time": time}))
    assert compress(original, "a.spk").stat().st_size < max_bytes
    np.testing.assert_array_equal(decompress("a.spk")["time"].values, time, strict=True)


def test_padding_that_is_not_nan_is_kept_too():
    original = build_recording().fillna(3)
    assert decode(compress(original, "a.spk").read_bytes()).shape == (150, 2)
    assert_recordings_equal(decompress("a.spk"), original)


def test_the_monkey_recording_round_trips(recordings):
    run_command("compress", recordings / "reach.nc")
    run_command("decompress", "reach.spk")
    assert_recordings_equal(wb.load("reach.nc"), wb.load(recordings / "reach.nc"))
