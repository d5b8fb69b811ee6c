"""The reader that `workbench.load` uses for .spk files."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import xarray as xr

from workbench.core.errors import WorkbenchError
from workbench.core.settings import Options
from workbench.spikes.archive import decompress


@contextmanager
def open_compressed(path: Path, options: Options) -> Iterator[xr.Dataset]:
    try:
        recording = decompress(path)
    except WorkbenchError as error:
        raise WorkbenchError(f"{path.name} could not be read: {error}") from error
    yield recording
