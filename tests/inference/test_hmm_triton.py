"""The HMM's Triton kernels: in Triton's interpreter, in its compiler, and on a GPU if there is one."""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.devices import count_operations
from tests.inference.triton_checks import CASES, compare_with_host, make_problem
from workbench.core.backend import Backend
from workbench.core.devices import count_gpus
from workbench.inference import batched_hmm


@pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="needs Triton")
@pytest.mark.parametrize(("check", "interpret"), [("compare_with_host", "1"), ("compile_for_h100", "0")])
def test_kernels_without_a_gpu(check, interpret):
    command = [sys.executable, "-m", "tests.inference.triton_checks", check]
    environment = os.environ | {"TRITON_INTERPRET": interpret}
    subprocess.run(command, check=True, cwd=Path(__file__).parents[2], env=environment)


def test_kernels_on_a_gpu():
    if not count_gpus():
        pytest.skip("needs a GPU")
    compare_with_host("cuda:0", [*CASES, (24, [300, 99], 1, 300), (64, [40, 9], 2, 8), (5, [3000], 1, 38)])


def test_a_kernel_that_fails_is_reported_and_not_used(monkeypatch):
    import torch

    def fail_to_compile(*_arguments):
        raise RuntimeError("no C compiler")

    monkeypatch.setattr(batched_hmm, "_launch_kernel", fail_to_compile)
    with pytest.warns(RuntimeWarning, match="runs on the CPU: no C compiler"):
        assert not batched_hmm.can_run_kernels.__wrapped__(torch.device("cpu"), torch.float64, 2)


def test_the_operation_count_does_not_grow_with_the_steps():
    def count_pass_operations(step_count):
        problem = list(map(Backend("meta", "float64").to_device, make_problem(3, [step_count], 1)))
        return count_operations(lambda: batched_hmm.smooth_hidden_states(*problem))

    assert count_pass_operations(20) == count_pass_operations(400) < 25
    assert count_pass_operations(1000) == count_pass_operations(20_000) < 35
