"""Loading tables beside `pandas.read_csv` alone, and the size and speed of a saved result."""

import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

import workbench as wb
from benchmarks._timing import format_duration, measure_seconds, print_table, run_in_fresh_process

ROW_COUNT, BLOCK_SIZE = 1_000_000, 10_000
OPTIONS = {"spike times": {"bin_width": 0.02}}
# A fresh process for each size, which polls its own memory: the peak is too brief to sample externally.
LOAD_SCRIPT = """
import sys, threading, time, pandas, psutil, workbench
read = {"wb.load": workbench.load, "pandas": pandas.read_csv}[sys.argv[1]]
read(sys.argv[2])
process, reading = psutil.Process(), threading.Thread(target=read, args=[sys.argv[3]])
idle = peak = process.memory_info().rss
start = time.perf_counter()
reading.start()
while reading.is_alive():
    peak = max(peak, process.memory_info().rss)
    reading.join(0.002)
print(time.perf_counter() - start, (peak - idle) / 1e6)
"""


def write_table(kind, row_count, path):
    """Write one block of random rows repeatedly with shifted times, which is faster than formatting all."""
    rng = np.random.default_rng(0)
    values = pd.DataFrame(rng.normal(size=(BLOCK_SIZE, 8)).round(5)).add_prefix("ch")
    step = np.arange(BLOCK_SIZE)
    if kind == "long":
        channels = [f"unit {index % 20}" for index in step]
        block, times = (
            pd.DataFrame({"channel": channels, "value": values["ch0"]}),
            step // 20 * 20 / BLOCK_SIZE,
        )
    elif kind == "spike times":
        block, times = (
            pd.DataFrame({"unit": rng.integers(0, 100, BLOCK_SIZE)}),
            np.sort(rng.random(BLOCK_SIZE)) * 0.999,
        )
    else:
        block, times = values if kind == "wide, 8 channels" else values[["ch0"]], step / BLOCK_SIZE
    block = block.set_axis([f"@{time:.6f}".replace("@0", "@") for time in times])
    header, _, body = block.to_csv().partition("\n")
    with path.open("w") as file:
        file.write(f"time{header}\n")
        file.writelines(body.replace("@", str(second)) for second in range(row_count // BLOCK_SIZE))
    return path


def compare_with_pandas(directory):
    for kind in ("wide, 8 channels", "wide, 1 channel", "long", "spike times"):
        path, options = write_table(kind, ROW_COUNT, directory / "table.csv"), OPTIONS.get(kind, {})
        readers = partial(wb.load, path, **options), partial(pd.read_csv, path)
        timings = [[measure_seconds(read, repeats=3) for read in readers] for _ in range(5)]  # interleaved
        workbench_seconds, pandas_seconds = np.median(timings, axis=0)
        yield (
            kind,
            format_duration(workbench_seconds),
            format_duration(pandas_seconds),
            f"{workbench_seconds / pandas_seconds:.2f}",
        )


def measure_scaling(directory):
    def measure_load(reader, path):
        runs = [
            run_in_fresh_process([sys.executable, "-c", LOAD_SCRIPT, reader, warmup_path, path])[2]
            for _ in range(3)
        ]
        elapsed, peak = np.median([list(map(float, run.split())) for run in runs], axis=0)
        return format_duration(elapsed), f"{peak:.0f} MB"

    warmup_path = write_table("long", BLOCK_SIZE, directory / "small.csv")
    for kind in ("wide, 8 channels", "long"):
        for row_count in (ROW_COUNT, 10 * ROW_COUNT):
            path = write_table(kind, row_count, directory / "table.csv")
            size = f"{path.stat().st_size / 1e6:.0f} MB"
            yield kind, f"{row_count:,}", size, *measure_load("wb.load", path), *measure_load("pandas", path)


def measure_saving(directory, recordings):
    for data in ["reaching", *([recordings / "reach.nc"] if recordings else [])]:
        result, path = wb.run("kalman", data, states=3, iterations=5, progress=False), directory / "result.nc"
        writers = {"wb.save": wb.save, "uncompressed": lambda r, p: r.to_netcdf(p, engine="h5netcdf")}
        for name, save in writers.items():
            elapsed = measure_seconds(partial(save, result, path))
            yield Path(data).name, name, f"{path.stat().st_size / 1e6:.1f} MB", format_duration(elapsed)


def run(options):
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        print_table(["A million rows", "wb.load", "pandas.read_csv", "Ratio"], compare_with_pandas(directory))
        print_table(
            ["Table", "Rows", "File", "wb.load", "Its peak", "pandas.read_csv", "Its peak"],
            measure_scaling(directory),
        )
        print_table(
            ["Kalman result of", "Written by", "Size", "Time"], measure_saving(directory, options.recordings)
        )
