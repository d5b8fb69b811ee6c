"""How every benchmark measures and prints."""

import statistics
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import psutil


def measure_seconds(call, repeats=7, budget=3.0):
    """The median time of `call`, after one call to warm up. Slow calls are repeated less."""
    call()
    times = []
    while len(times) < repeats and (not times or sum(times) < budget):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def run_in_fresh_process(command, **options):
    """Wall time, peak resident megabytes (with its children) and standard output of a command."""
    start, peak = time.perf_counter(), 0
    process = psutil.Popen([str(part) for part in command], stdout=subprocess.PIPE, text=True, **options)
    with ThreadPoolExecutor(1) as pool:
        finished = pool.submit(lambda: (process.communicate()[0], time.perf_counter() - start))
        while not finished.done():
            try:
                peak = max(
                    peak, sum(p.memory_info().rss for p in [process, *process.children(recursive=True)])
                )
            except psutil.Error:
                continue
            finally:
                time.sleep(0.03)
    output, elapsed = finished.result()
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    return elapsed, peak / 1e6, output


def format_duration(value):
    return f"{value:.3g} s" if value >= 1 else f"{1000 * value:.3g} ms"


def print_table(header, rows):
    """Print rows as they are made."""
    print(f"\n| {' | '.join(header)} |\n|{'---|' * len(header)}", flush=True)
    for row in rows:
        print(f"| {' | '.join(map(str, row))} |", flush=True)
