"""Public data sets that `workbench data fetch` downloads, and `wb.load` then opens by name."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np
import xarray as xr

from workbench.core.errors import WorkbenchError, make_choice_error
from workbench.core.paths import get_workspace_directory
from workbench.io.binning import Spikes, bin_spikes
from workbench.io.options import ReadOptions
from workbench.io.provenance import add_manifest
from workbench.io.registry import open_path
from workbench.io.selection import make_time_coordinate

_CHECKSUM_DIRECTORY = Path(__file__).parent / "checksums"
_GITHUB_URL = "https://raw.githubusercontent.com"


class Download(NamedTuple):
    title: str
    size: str
    credit: str
    url: str
    reader: Callable[[Path, ReadOptions], xr.Dataset]
    options: dict[str, float] = {}  # noqa: RUF012  # suggested read options


def _read_studyforrest(directory: Path, options: ReadOptions) -> xr.Dataset:
    with open_path(directory, options) as recording:
        recording.attrs["notes"] = "Neighbouring segments overlap by about 16 s of film."
        return recording.assign_coords(time=make_time_coordinate(recording.sizes["time"], rate=0.5))


def _read_linear_track(directory: Path, options: ReadOptions) -> xr.Dataset:
    """Read nested cell arrays, indexed by tetrode and then by cluster. Empty cells are skipped."""
    import scipy.io

    def iterate_spike_trains(cell: np.ndarray) -> Iterator[np.ndarray]:
        if cell.dtype.names:
            yield from (time.ravel() for time in cell["time"].ravel() if time.size)
        elif cell.dtype == object:
            for child in cell.ravel():
                yield from iterate_spike_trains(child)

    path = directory / "spikes.mat"
    spike_trains = list(iterate_spike_trains(scipy.io.loadmat(path)["spikes"]))
    spikes = Spikes.from_trains(spike_trains, [str(unit) for unit in range(len(spike_trains))])
    return add_manifest(bin_spikes(spikes, options, "linear-track"), [path])


DOWNLOADS = {
    "studyforrest": Download(
        "fMRI of 15 people watching a film, 278 parcels",
        "202 MB",
        "From studyforrest (PDDL): Hanke, Häusler, Wagner, Waite and Mönch.",
        f"{_GITHUB_URL}/psychoinformatics-de/studyforrest-data-aggregate/9f0f805d39506f89aabbb51bee831799b1f37136/",
        _read_studyforrest,
    ),
    "linear-track": Download(
        "Spike times of 31 tetrode units on a linear track",
        "177 kB",
        "From nelpy's example data (MIT), the nelpy authors.",
        f"{_GITHUB_URL}/nelpy/example-data/099548c0608ffaa92933c66346c0d96f05a18622/linear-track/",
        _read_linear_track,
        {"bin_width": 0.02},
    ),
}


def read_checksums(name: str) -> dict[str, str]:
    """Return the SHA-256 of each file of the data set `name`, by relative path."""
    lines = (_CHECKSUM_DIRECTORY / f"{name}.txt").read_text(encoding="utf-8").splitlines()
    return {file: digest for digest, file in map(str.split, lines)}


def is_fetched(name: str) -> bool:
    directory = get_workspace_directory() / "data" / name
    return directory.is_dir() and all((directory / file).is_file() for file in read_checksums(name))


def fetch_dataset(name: str, mirror: str | None = None, on_file: Callable[[], object] = lambda: None) -> Path:
    """Download missing or corrupt files, verify their checksums, and return their directory."""
    import pooch

    if name not in DOWNLOADS:
        raise make_choice_error("data set", name, DOWNLOADS)
    directory, url = get_workspace_directory("data", name), (mirror or DOWNLOADS[name].url).rstrip("/")
    downloader = pooch.create(directory, f"{url}/", registry=read_checksums(name))
    logger = pooch.get_logger()
    logger.disabled, was_disabled = True, logger.disabled  # it would print a line for each file
    try:
        for file in downloader.registry:
            try:
                downloader.fetch(file)
            except OSError as error:
                raise WorkbenchError(
                    f"could not download {url}/{file} ({type(error).__name__}); run it again to resume"
                ) from error
            except ValueError as error:
                raise WorkbenchError(
                    f"{url}/{file} was discarded: {str(error).partition('. ')[0]}"
                ) from error
            on_file()
    finally:
        logger.disabled = was_disabled
    return directory


@contextmanager
def open_download(name: str, options: ReadOptions) -> Iterator[xr.Dataset]:
    download = DOWNLOADS[name]
    if not is_fetched(name):
        raise WorkbenchError(f"{name} ({download.size}) is not downloaded; run `workbench data fetch {name}`")
    recording = download.reader(get_workspace_directory("data", name), options)
    yield recording.assign_attrs(source=name, title=download.title, credit=download.credit)
