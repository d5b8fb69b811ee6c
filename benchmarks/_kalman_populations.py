"""The Poisson model: its scaling, and EM beside an ssm on PYTHONPATH."""

import sys
import time
from importlib.util import find_spec

import numpy as np

import workbench as wb
from benchmarks._recordings import load_recording
from benchmarks._timing import format_duration, print_table, run_in_fresh_process
from workbench.kalman import PoissonStateSpace, StateSpace


def measure_iteration_seconds(fit, iteration_count):
    """Return the CPU time of one iteration, without the start. `fit` returns the iterations that it made."""
    samples = []
    for count in (1, 1 + iteration_count):
        start = time.process_time()
        samples.append((fit(count), time.process_time() - start))
    done, elapsed = np.diff(samples, axis=0)[0]
    return elapsed / done


def measure_em(counts, state_count, iteration_count=10):
    start = PoissonStateSpace.random(state_count, counts.shape[2])
    start = start.replace(d=np.log(counts.mean(axis=(0, 1)) + 1e-3)).fit(counts[:2, :100], iterations=1)
    return measure_iteration_seconds(
        lambda count: len(start.fit(counts, iterations=count, tolerance=0).history), iteration_count
    )


def measure_ssm_em(counts, state_count, iteration_count=2):
    import ssm

    def fit(count):
        np.random.seed(0)  # noqa: NPY002
        model = ssm.LDS(counts.shape[2], state_count, emissions="poisson", emission_kwargs={"link": "log"})
        model.fit(list(counts.astype(int)), num_iters=count, num_init_iters=1, verbose=0)
        return count

    return measure_iteration_seconds(fit, iteration_count)


def time_simulated_study(unit_count, minutes):
    """Print the CPU time of the default study on one trial of 20 ms bins, with 8 states and 5 spikes/s."""
    model, rng = PoissonStateSpace.random(8, unit_count), np.random.default_rng(0)
    latents = StateSpace(A=model.A, Q=model.Q, C=model.C[0], R=1, P0=1).sample(3000 * minutes).latent[0]
    blocks = np.array_split(latents.values, minutes)
    counts = np.concatenate([rng.poisson(np.exp(block @ model.C.T - 2.3)).astype("u1") for block in blocks])
    wb.run("kalman", counts[:500, :8], progress=False)  # compilation
    start = time.process_time()
    wb.run("kalman", counts, progress=False)
    print(time.process_time() - start)


def measure_scaling(sizes=((125, 15), (500, 15), (500, 60))):
    for size in sizes:
        code = f"from {__name__} import time_simulated_study; time_simulated_study{size}"
        _, megabytes, output = run_in_fresh_process([sys.executable, "-c", code])
        yield *size, format_duration(float(output)), f"{megabytes / 1000:.1f} GB"


def run(directory):
    counts = load_recording(directory, "Maze")["signal"].values[:200]
    methods = {"Ours": measure_em} | ({"ssm": measure_ssm_em} if find_spec("ssm") else {})
    rows = [(name, format_duration(measure(counts, 16))) for name, measure in methods.items()]
    print_table(["200 trials, 16 states", "CPU time of one EM iteration"], rows)
    print_table(["Units", "Minutes", "CPU time of the study", "Peak memory"], measure_scaling())
