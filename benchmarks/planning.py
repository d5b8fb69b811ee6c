"""`plan` beside SciPy's bounded least squares on the same problem."""

import numpy as np

from benchmarks._timing import format_duration, measure_seconds, print_table
from tests.planning.reference import make_random_problem, solve_least_squares
from workbench.kalman import StateSpace
from workbench.planning import plan


def measure_timings():
    for states, inputs, steps in ((4, 2, 20), (8, 2, 50), (8, 4, 50), (8, 2, 200)):
        ours, theirs = [], []
        for seed in range(5):
            start, goal = np.random.default_rng(seed).normal(0, 2, (2, states))
            arguments = StateSpace.random(states, 2, inputs, seed), start, goal, steps, (-1, 1), 0.01
            ours.append(measure_seconds(lambda arguments=arguments: plan(*arguments), 5, 0.3))
            theirs.append(measure_seconds(lambda arguments=arguments: solve_least_squares(*arguments), 1, 0))
        ratio = np.median(np.divide(theirs, ours))
        yield (
            f"{states}, {inputs}, {steps}",
            format_duration(np.median(ours)),
            format_duration(max(ours)),
            f"{ratio:.1f}×",
        )


def run(options):
    print_table(
        ["States, inputs, steps", "Median of 5 problems", "Slowest", "Against SciPy"], measure_timings()
    )
    problems = [make_random_problem(seed, (0.5, 1.6), 50) for seed in range(9000, 9200)]
    excess = [float(plan(**problem).cost) / solve_least_squares(**problem)[0] - 1 for problem in problems]
    print(f"\nOn 200 problems of spectral radius 0.5 to 1.6, our cost is ≤ {max(excess):.1e} above SciPy's.")
