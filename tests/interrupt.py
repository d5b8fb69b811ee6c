"""Interrupt a study and resume it from its checkpoints."""

import itertools

import numpy as np
import pytest

import workbench as wb
from workbench.core.progress import Progress


class Stopped(Exception):
    pass


class InMemoryProgress(Progress):
    def __init__(self, checkpoints, stop_at=None):
        super().__init__()
        self.checkpoints, self.stop_at, self.update_counter = checkpoints, stop_at, itertools.count(1)

    def __call__(self, *update, **keywords):
        if next(self.update_counter) == self.stop_at:
            raise Stopped

    def checkpoint(self, name, state, *, final=False):
        self.checkpoints[name] = {key: np.array(value) for key, value in state().items()}

    def restore(self, name):
        return self.checkpoints.get(name)


def run_interrupted(study, data, stop_at, **settings):
    """Return the result of a run that was interrupted at its `stop_at`-th update and resumed."""
    checkpoints = {}
    with pytest.raises(Stopped):
        wb.run(study, data, progress=InMemoryProgress(checkpoints, stop_at), **settings)
    assert checkpoints
    return wb.run(study, data, progress=InMemoryProgress(checkpoints), **settings)
