"""Label accuracy on planted blankets with default settings: python -m benchmarks._dmbd_accuracy [SEED ...]"""

import sys

import numpy as np

import workbench as wb
from benchmarks._timing import print_table
from tests.dmbd.planted import (
    LEVELS,
    compute_accuracy,
    get_signal,
    get_sizes,
    infer_oracle_labels,
    make_planted,
    score_result,
)


def measure_accuracy(level, objects, seeds):
    accuracies, oracle_accuracies = [], []
    for seed in seeds:
        planted = make_planted(seed, level, objects)
        accuracies.append(
            score_result(planted, wb.run("dmbd", get_signal(planted), progress=False, **get_sizes(planted)))
        )
        oracle_accuracies.append(compute_accuracy(planted.labels, infer_oracle_labels(planted), objects))
    ranges = (f"{min(scores):.3f} to {max(scores):.3f}" for scores in (accuracies, oracle_accuracies))
    return level, objects, *ranges, f"{max(0, np.subtract(oracle_accuracies, accuracies).max()):.3f}"


if __name__ == "__main__":
    seeds = [int(seed) for seed in sys.argv[1:]] or [100, 101, 102]
    header = ["Level", "Objects", "Accuracy", "Oracle", "Largest shortfall"]
    print_table(header, (measure_accuracy(level, objects, seeds) for level in LEVELS for objects in (1, 2)))
