"""Spikes sorted by Kilosort, and perhaps curated in Phy."""

import csv
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import xarray as xr

from workbench.core.errors import WorkbenchError
from workbench.core.formatting import format_name_list
from workbench.io.arrays.containers import open_npy_array
from workbench.io.binning import Spikes, bin_spikes, require_bin_width
from workbench.io.directories import find_first_file
from workbench.io.options import ReadOptions, make_option_error
from workbench.io.provenance import add_manifest, add_notes
from workbench.io.text import decode_file

# params.py is Python, and is searched rather than run.
_SAMPLE_RATE_PATTERN = re.compile(
    r"""^\s*sample_rate\s*=\s*(?:[\w.]+\(|["'])?(\d+\.?\d*(?:e\+?\d+)?)["')]?\s*(?:#.*)?$""", re.M | re.I
)


def _read_sampling_rate(params_path: Path | None, directory: Path) -> float:
    if (
        params_path
        and (match := _SAMPLE_RATE_PATTERN.search(str(decode_file(params_path).unicode_markup)))
        and float(match[1])
    ):
        return float(match[1])
    raise WorkbenchError(f"{directory.name} has no params.py with a sample_rate; give it, such as rate=30000")


def _read_cluster_groups(path: Path | None) -> dict[str, str]:
    """Return each cluster's label, such as good, mua or noise."""
    lines = str(decode_file(path).unicode_markup).splitlines() if path else []
    if not lines:
        return {}
    header, *rows = csv.reader(lines, delimiter="\t" if "\t" in lines[0] else ",")
    names = [name.strip() for name in header]
    columns = [names.index(name) for name in ("group", "KSLabel") if name in names] or [1]
    return {
        row[0].strip(): next(
            (label for column in columns if column < len(row) and (label := row[column].strip().lower())), ""
        )
        for row in rows
        if row
    }


@contextmanager
def open_phy(path: Path, options: ReadOptions) -> Iterator[xr.Dataset]:
    """Open an output directory, or the one that contains the file `path`."""
    directory = path if path.is_dir() else path.parent
    times_path, params_path = (
        find_first_file(directory, "spike_times.npy"),
        find_first_file(directory, "params.py"),
    )
    clusters_path = find_first_file(directory, "spike_clusters.npy", "spike_templates.npy")
    groups_path = find_first_file(
        directory, "cluster_group.tsv", "cluster_groups.csv", "cluster_info.tsv", "cluster_KSLabel.tsv"
    )
    if times_path is None or clusters_path is None:
        missing_name = "spike_clusters.npy" if times_path else "spike_times.npy"
        raise WorkbenchError(f"{directory.name} holds a spike sorter's output, but no {missing_name}")
    require_bin_width(options, directory.name)
    seconds = open_npy_array(times_path).values / np.float64(
        options.rate or _read_sampling_rate(params_path, directory)
    )
    spikes, groups = (
        Spikes.from_labels(seconds, open_npy_array(clusters_path).values, directory.name),
        _read_cluster_groups(groups_path),
    )
    group_by_unit = {name: groups.get(name) or "unsorted" for name in spikes.names}
    present_groups = set(group_by_unit.values())
    selected_groups = {None: present_groups - {"noise"}, "all": present_groups}.get(
        options.variable, {options.variable}
    )
    selected_units = [name for name in spikes.names if group_by_unit[name] in selected_groups]
    if not selected_units:
        raise make_option_error(
            "variable", options.variable or "good", "group of clusters", ["all", *sorted(present_groups)]
        )
    recording = bin_spikes(
        spikes, options.replace(channels=options.channels or selected_units), directory.name
    )
    recording.coords["group"] = ("channel", [group_by_unit[name] for name in recording["channel"].values])
    if not options.channels and (
        excluded_units := [name for name in spikes.names if group_by_unit[name] not in selected_groups]
    ):
        excluded_groups = " or ".join(sorted(present_groups - selected_groups))
        recording = add_notes(
            recording,
            f"Clusters labelled {excluded_groups} are left out ({format_name_list(excluded_units)}); "
            "variable=all keeps them.",
        )
    yield add_manifest(recording, filter(None, [times_path, clusters_path, params_path, groups_path]))
