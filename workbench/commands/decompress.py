from __future__ import annotations

import warnings
from pathlib import Path
from typing import TYPE_CHECKING

import click

from workbench.commands._terminal import print_text
from workbench.core.errors import WorkbenchError
from workbench.core.progress import open_progress
from workbench.io.output_file import OutputFile

if TYPE_CHECKING:
    import xarray as xr


def _write_table(recording: xr.Dataset, path: Path) -> None:
    """Write a CSV file with a row for each step, excluding padding, and a column for each channel."""
    import numpy as np
    import pandas as pd

    from workbench.core.recording import get_trial_lengths, get_valid_step_mask
    from workbench.io.export import write_csv

    trial, step = np.nonzero(get_valid_step_mask(get_trial_lengths(recording), recording.sizes["time"]))
    counts = recording["signal"].values[trial, step].astype(np.uint64)
    index = {"trial": recording["trial"].values[trial]} if recording.sizes["trial"] > 1 else {}
    index["time"] = recording["time"].values[step]
    rows = pd.MultiIndex.from_arrays(list(index.values()), names=list(index))
    with path.open("wb") as file:
        write_csv(pd.DataFrame(counts, rows, recording["channel"].values), file)


@click.command()
@click.argument("file")
@click.option("--out", "-o", metavar="FILE", help="A .nc, .npy or .csv file.  [default: NAME.nc]")
@click.option("--overwrite", is_flag=True, help="Replace --out if it exists.")
def command(file: str, out: str | None, overwrite: bool) -> None:
    """Restore compressed spike counts.

    A .nc file gets the whole recording. A .csv gets the counts with their trials, times and channel names,
    and a .npy the counts alone.
    """
    from workbench.spikes.archive import open_archive
    from workbench.spikes.codec import IncompleteFileWarning

    output = OutputFile(out, None, [file], overwrite=overwrite, default_name=f"{Path(file).stem}.nc")
    if (suffix := output.path.suffix.lower()) not in (".nc", ".npy", ".csv"):
        raise WorkbenchError(f"{output.path.name} must end in .nc, .npy or .csv")
    with (
        warnings.catch_warnings(action="ignore", category=IncompleteFileWarning),  # printed below
        open_archive(file) as archive,
        open_progress(True) as progress,
        output.write() as temporary_path,
    ):
        if suffix == ".csv":
            _write_table(archive.to_recording(), temporary_path)
        else:
            (archive.to_netcdf if suffix == ".nc" else archive.to_npy)(temporary_path, progress)
    if notes := archive.skeleton.attrs.get("notes"):
        print_text(notes, err=True)
    print_text(f"Saved {output.path}")
