"""Predictive coding beside pcx.

pcx runs under the interpreter that PCX_PYTHON names, by default this one.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

import workbench as wb
from benchmarks._timing import format_duration, print_table, run_in_fresh_process
from workbench.predictive.image_study import LABEL_SMOOTHING

SCRIPT = Path(__file__).with_name("_predictive_training.py")
TRAINERS = {"ours": "ours", "pcx-scan": "pcx, steps scanned", "pcx-unrolled": "pcx, steps unrolled"}
# A width of 896 gives ten times the weights, and 2560 ten times the units.
CASES = [(256, 30, False), (256, 3, True), (896, 2, False), (2560, 1, False)]  # width, epochs, one core


def _save_digits(path):
    digits = wb.load("digits")
    x, labels, train = digits.signal.values[:, 0], digits.condition.values, digits.split.values == "train"
    x = x - x[train].mean(axis=0)
    x /= x[train].std()
    y = (np.eye(10)[labels] * (1 - LABEL_SMOOTHING) + LABEL_SMOOTHING / 10).astype(np.float32)
    np.savez(path, x=x[train], y=y[train], test_x=x[~train], test_labels=labels[~train])


def _measure_speed(data):
    peer_python = os.environ.get("PCX_PYTHON", sys.executable)
    has_peer = subprocess.run([peer_python, "-c", "import pcx"], capture_output=True).returncode == 0
    if not has_peer:
        print(f"\npcx is not installed under {peer_python}, so only ours is timed. Set PCX_PYTHON.")
    for width, epochs, one_core in CASES:
        if one_core and not hasattr(os, "sched_setaffinity"):
            continue
        # Both sides size their thread pools by the cores that they may use.
        set_affinity = (lambda: os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])) if one_core else None
        for trainer, label in TRAINERS.items() if has_peer else [("ours", "ours")]:
            command = [
                sys.executable if trainer == "ours" else peer_python,
                SCRIPT,
                trainer,
                data,
                width,
                epochs,
            ]
            process_seconds, _, output = run_in_fresh_process(command, preexec_fn=set_affinity)
            measurements = json.loads(output)
            if trainer == "ours":
                our_step, our_process_seconds = measurements["step"], process_seconds
            yield (
                f"64-{width}-{width}-10", "1" if one_core else "all", epochs, label,
                format_duration(measurements["first"]), format_duration(measurements["step"]),
                f"{measurements['step'] / our_step:.2f}×", format_duration(measurements["cpu"]),
                format_duration(process_seconds), f"{process_seconds / our_process_seconds:.2f}×",
                f"{measurements['accuracy']:.1%}",
            )  # fmt: skip


def run(options):
    with tempfile.TemporaryDirectory() as directory:
        _save_digits(data := Path(directory, "digits.npz"))
        header = ["Network", "Cores", "Epochs", "Trainer", "First step", "Later steps", "Against ours"]
        print_table(
            [*header, "CPU time a step", "Fresh process", "Against ours", "Accuracy"], _measure_speed(data)
        )
