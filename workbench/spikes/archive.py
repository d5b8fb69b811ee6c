"""Compressed files of whole recordings: the counts with their trials, names, times and other variables."""

import json
import math
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr

from workbench.core.errors import WorkbenchError
from workbench.core.progress import SILENT, Progress
from workbench.core.recording import as_recording, get_sampling_interval, get_trial_lengths
from workbench.core.validation import AXES, validate_size
from workbench.io.checksum import append_checksum
from workbench.io.output_file import OutputFile, PathLike
from workbench.io.provenance import add_notes
from workbench.spikes.chunks import format_bin_location, get_count_signal, iterate_chunks
from workbench.spikes.codec import Reader, Writer, describe_interruption
from workbench.spikes.container import make_corruption_error
from workbench.spikes.metadata import deserialize_variables, serialize_variables

_DIMS = AXES[:3]
_SOURCE_ATTRIBUTES = ("source", "example", "read_options")


def _has_nan_padding(signal: Any, trial_lengths: np.ndarray) -> bool:
    short_trials = np.flatnonzero(trial_lengths < signal.shape[1])
    padding = (signal[trial, trial_lengths[trial] :] for trial in short_trials)
    return bool(
        len(short_trials) and signal.dtype.kind == "f" and all(np.isnan(part).all() for part in padding)
    )


def compress(recording: Any, path: PathLike, *, overwrite: bool = False, progress: Progress = SILENT) -> Path:
    """Write a recording of spike counts to a file that `decompress` restores exactly.

    Parameters
    ----------
    recording : xarray.Dataset or array_like
        Counts of shape (trial, time, channel) or (time, channel). Other variables are stored too.
    path : path-like
        The output file, by convention ``NAME.spk``.
    overwrite : bool, default False
        Replace `path` if it exists. The recording's source files are never replaced.
    progress : Progress, optional
        Receives the number of steps compressed.

    Returns
    -------
    pathlib.Path
        The file that was written.
    """
    return write_archive(as_recording(recording), OutputFile(path, None, overwrite=overwrite), progress)


def write_archive(recording: xr.Dataset, output: OutputFile, progress: Progress) -> Path:
    """Compress `recording` to `output`, and return the path that was written."""
    output.add_inputs([recording.attrs.get("source"), *json.loads(recording.attrs.get("manifest", "{}"))])
    signal, trial_lengths = get_count_signal(recording), get_trial_lengths(recording)
    skips_padding = _has_nan_padding(signal.data, trial_lengths)
    trial_lengths = trial_lengths if skips_padding else np.full_like(trial_lengths, recording.sizes["time"])
    variables, attachment = serialize_variables(recording)
    layout = {
        "sizes": dict(recording.sizes),
        "attrs": {name: value for name, value in recording.attrs.items() if name not in _SOURCE_ATTRIBUTES},
        "signal": signal.attrs,
        "skips_padding": skips_padding,
        "variables": variables,
    }
    is_timed = recording["time"].attrs.get("units") != "steps" and recording.sizes["time"] > 1
    writer_options: dict[str, Any] = {
        "channel_names": signal["channel"].values.tolist() if "channel" in signal.coords else None,
        "bin_width": float(f"{get_sampling_interval(recording):.9g}") if is_timed else None,
        "layout": {"recording": layout},
        "attachment": attachment,
    }
    with (
        output.write() as temporary_path,
        temporary_path.open("wb") as file,
        Writer(file, signal.sizes["channel"], signal.dtype, **writer_options) as writer,
    ):
        done, total = 0, int(trial_lengths.sum())
        for trial, start, rows in iterate_chunks(signal.data, trial_lengths, writer.block_steps):
            writer.write(rows, partial(format_bin_location, signal, trial, start))
            progress("Compressing", done := done + len(rows), total)
    return output.path


class Archive:
    """An open compressed file. `skeleton` is its recording without the signal."""

    skeleton: xr.Dataset
    _trial_lengths: np.ndarray

    def __init__(self, reader: Reader) -> None:
        self._reader, self.dtype = reader, reader.dtype
        try:
            if "recording" in reader.about:
                self._parse_recording_layout(reader.about["recording"])
            else:
                self._parse_array_layout()
            is_consistent = (
                self.shape[2] == reader.shape[1]
                and all(
                    self.skeleton.sizes.get(dim, n) == n >= 0
                    for dim, n in zip(_DIMS, self.shape, strict=True)
                )
                and ((self._trial_lengths >= 0) & (self._trial_lengths <= self.shape[1])).all()
                and self._trial_lengths.sum() == reader.shape[0]
            )
        except WorkbenchError:
            raise
        except (KeyError, IndexError, TypeError, ValueError, AttributeError, OverflowError):
            is_consistent = False
        if not is_consistent:
            raise make_corruption_error("the description does not fit the counts")
        if not reader.is_complete:
            self.skeleton = add_notes(self.skeleton, describe_interruption(reader.shape[0]))

    def _get_uniform_lengths(self) -> np.ndarray:
        if (steps := self._reader.shape[0]) != self.shape[0] * self.shape[1] or not steps * self.shape[2]:
            raise WorkbenchError(
                f"these spikes have shape {self._reader.shape}, which is not a valid recording shape"
            )
        return np.broadcast_to(self.shape[1], self.shape[0])

    def _parse_recording_layout(self, layout: dict[str, Any]) -> None:
        reader = self._reader
        self.shape, self.attrs = tuple(int(layout["sizes"][dim]) for dim in _DIMS), dict(layout["signal"])
        self.skeleton = deserialize_variables(
            layout["variables"], layout["sizes"], reader.channel_names, reader.attachment
        )
        self.skeleton.attrs = layout["attrs"]
        self._trial_lengths = (
            get_trial_lengths(self.skeleton) if layout["skips_padding"] else self._get_uniform_lengths()
        )

    def _parse_array_layout(self) -> None:
        """Derive the shape and coordinates of a file that `encode` or `Writer` wrote."""
        reader = self._reader
        shape = reader.about.get("shape", reader.shape)
        self.shape = (math.prod(shape[:-2]), *shape[-2:]) if len(shape) > 1 else (1, *reader.shape)
        self._trial_lengths, self.attrs, self.skeleton = self._get_uniform_lengths(), {}, xr.Dataset()
        validate_size(self.shape[1:2], "the time axis")
        time = np.arange(self.shape[1]) * (reader.bin_width or 1)
        self.skeleton.coords["time"] = "time", time, {"units": "s" if reader.bin_width else "steps"}
        if reader.channel_names is not None:
            self.skeleton.coords["channel"] = "channel", reader.channel_names

    def decode_into(self, signal: Any, progress: Progress = SILENT) -> None:
        """Decode the counts, one block at a time, into the (trial, time, channel) array-like `signal`."""
        trial = start = done = 0
        for block in self._reader:
            progress("Restoring", done := done + len(block), self._reader.shape[0])
            while len(block):
                step_count = min(len(block), int(self._trial_lengths[trial]) - start)
                signal[trial, start : start + step_count] = block[:step_count]
                block, start = block[step_count:], start + step_count
                if start == self._trial_lengths[trial]:
                    trial, start = trial + 1, 0
        for short_trial in np.flatnonzero(self._trial_lengths < self.shape[1]):
            signal[short_trial, self._trial_lengths[short_trial] :] = np.nan

    def to_recording(self) -> xr.Dataset:
        validate_size(self.shape, "the signal", self.dtype.itemsize)
        signal = np.empty(self.shape, self.dtype)
        self.decode_into(signal)
        return self.skeleton.assign(signal=(_DIMS, signal, self.attrs))

    def _validate_disk_space(self, path: Path) -> None:
        size = math.prod(self.shape) * self.dtype.itemsize
        free_bytes = shutil.disk_usage(path.parent).free
        if size > free_bytes:
            raise WorkbenchError(
                f"the counts need {size:,} bytes, but the disk of {path.parent.absolute()} has "
                f"{free_bytes:,} bytes free; free some space, or write to another disk"
            )

    def to_npy(self, path: Path, progress: Progress = SILENT) -> None:
        """Write only the counts, as (time, channel) if there is one trial."""
        self._validate_disk_space(path)
        shape = self._reader.about.get("shape", self.shape[1:] if self.shape[0] == 1 else self.shape)
        counts = np.lib.format.open_memmap(path, "w+", self.dtype, tuple(shape))
        self.decode_into(counts.reshape(self.shape), progress)
        counts.flush()

    def to_netcdf(self, path: Path, progress: Progress = SILENT) -> None:
        import h5netcdf

        self._validate_disk_space(path)
        # netCDF has neither half floats nor booleans. xarray reads the latter from an attribute.
        stored_dtype = {"float16": "float32", "bool": "int8"}.get(self.dtype.name, self.dtype.name)
        self.skeleton.to_netcdf(path, engine="h5netcdf")
        with h5netcdf.File(path, "a") as file:
            for dim, size in zip(_DIMS, self.shape, strict=True):
                if dim not in file.dimensions:
                    file.dimensions[dim] = size
            signal = file.create_variable("signal", _DIMS, stored_dtype)
            signal.attrs.update(self.attrs | ({"dtype": "bool"} if self.dtype == bool else {}))
            self.decode_into(signal, progress)
        append_checksum(path)


@contextmanager
def open_archive(path: PathLike) -> Iterator[Archive]:
    source = Path(path).expanduser()
    if not source.is_file():
        raise WorkbenchError(f"there is no file {source}")
    with source.open("rb") as file:
        yield Archive(Reader(file))


def decompress(path: PathLike) -> xr.Dataset:
    """Read the recording in a compressed file.

    Parameters
    ----------
    path : path-like
        A ``.spk`` file.

    Returns
    -------
    xarray.Dataset
        The recording, with ``signal(trial, time, channel)`` in its original dtype.
    """
    with open_archive(path) as archive:
        return archive.to_recording().assign_attrs(source=str(Path(path).expanduser().resolve()))
