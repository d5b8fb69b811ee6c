"""Write files as other programs do."""

import struct
from datetime import UTC, datetime

import h5py
import numpy as np


def write_text(path, rows, delimiter=",", newline="\n", encoding="utf-8"):
    path.write_bytes("".join(delimiter.join(map(str, row)) + newline for row in rows).encode(encoding))
    return path


def write_workbook(path, **sheets):
    import openpyxl

    workbook = openpyxl.Workbook()
    for name, rows in sheets.items():
        sheet = workbook.create_sheet(name)
        for row in rows:
            sheet.append(list(row))
    workbook.save(path)
    return path


def write_hdf5(path, arrays):
    path.parent.mkdir(parents=True, exist_ok=True)
    with h5py.File(path, "w") as file:
        file.update(arrays)
    return path


def make_cell_array(items):
    """Return an object array, which SciPy writes as a MATLAB cell array."""
    array = np.empty(len(items), object)
    for index, item in enumerate(items):
        array[index] = item
    return array


def write_matlab_v73(path, **variables):
    """Write HDF5 after a 512-byte header, with axes reversed, text as UTF-16 and cells as references."""

    def add_variable(group, name, value):
        if isinstance(value, dict):
            for field, field_value in value.items():
                add_variable(group.require_group(name), field, field_value)
            kind = "struct"
        elif isinstance(value, list):
            store = group.file.require_group("#refs#")
            cells = [[add_variable(store, str(len(store)), cell).ref] for cell in value]
            group.create_dataset(name, data=cells, dtype=h5py.ref_dtype)
            kind = "cell"
        elif isinstance(value, str):
            group[name], kind = np.frombuffer(value.encode("utf-16-le"), "<u2")[:, None], "char"
        else:
            group[name], kind = np.atleast_2d(value).T, "double"
        group[name].attrs["MATLAB_class"] = np.bytes_(kind)
        return group[name]

    with h5py.File(path, "w", userblock_size=512) as file:
        for name, value in variables.items():
            add_variable(file, name, value)
    with path.open("r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file".ljust(124) + b"\x00\x02IM")
    return path


def make_nwb_session():
    import pynwb

    return pynwb.NWBFile("a test", "test", datetime(2024, 1, 1, tzinfo=UTC))


def write_nwb(path, session):
    import pynwb

    with pynwb.NWBHDF5IO(path, "w") as file:
        file.write(session)
    return path


def write_phy(directory, samples, clusters, groups=None):
    directory.mkdir(parents=True)
    np.save(directory / "spike_times.npy", np.asarray(samples, np.uint64)[:, None])
    np.save(directory / "spike_clusters.npy", np.asarray(clusters, np.int32))
    (directory / "params.py").write_text("dat_path = 'a.bin'\nsample_rate = 30000.\nraise SystemExit\n")
    if groups:
        write_text(directory / "cluster_group.tsv", [("cluster_id", "group"), *groups.items()], "\t")
    return directory


def write_suite2p(plane, traces, is_cell=None):
    """`traces` is regions by frames."""
    plane.mkdir(parents=True)
    np.save(plane / "F.npy", traces)
    np.save(plane / "Fneu.npy", np.ones_like(traces))
    is_cell = np.ones(len(traces)) if is_cell is None else is_cell
    np.save(plane / "iscell.npy", np.column_stack([is_cell, np.full(len(traces), 0.5)]))
    np.save(plane / "ops.npy", {"fs": 30.0})
    return plane


def pack_matlab_object(name, class_name):
    """Return a string, datetime or table as MATLAB v5 stores it: an opaque handle of six numbers."""

    def pack_element(data_type, data):
        return struct.pack("<II", data_type, len(data)) + data + bytes(-len(data) % 8)

    def pack_matrix(class_code, content):
        return pack_element(14, pack_element(6, struct.pack("<II", class_code, 0)) + content)

    shape = pack_element(5, struct.pack("<ii", 6, 1))
    handle = pack_element(6, struct.pack("<6I", 0xDD000000, 2, 1, 1, 1, 1))
    names = b"".join(pack_element(1, text) for text in (name, b"MCOS", class_name))
    return pack_matrix(17, names + pack_matrix(13, shape + pack_element(1, b"") + handle))
