import math

import param
import pytest
import xarray as xr

import workbench as wb
from tests.runs.helpers import invoke_command
from workbench.core import devices
from workbench.runs import device_check
from workbench.runs.device_check import check_study, find_crossover


class Settings(wb.StudySettings):
    uses_gpu = True
    device_check = ({"work": 1}, {"work": 10})

    work = param.Number(1, doc="The simulated CPU time, in seconds.")

    def estimate_cpu_seconds(self, recording):
        return 3 * self.work * devices.get_thread_count()


class SimulatedMachine:
    """A GPU that takes 4 s to start and 1 s for each fit, and is then `speed_up` times faster."""

    def __init__(self, speed_up=11, gpu_score=1.0):
        self.speed_up, self.gpu_score, self.seconds, self.start_seconds = speed_up, gpu_score, 0, 4
        self.study = wb.Study(
            name="timed", title="Timed", settings=Settings, run=self.run_study, simulates=True
        )

    def perf_counter(self):
        return self.seconds

    def run_study(self, recording, settings, progress):
        if settings.device == "cpu":
            self.seconds += settings.work
            return xr.Dataset({"score": 1.0})
        self.seconds += self.start_seconds + 1 + settings.work / self.speed_up
        self.start_seconds = 0
        return xr.Dataset({"score": self.gpu_score})

    def get_auto_device(self, work):
        return wb.run(self.study, work=work).attrs["device"]

    def check(self, monkeypatch):
        monkeypatch.setattr(device_check, "time", self)
        return check_study(self.study)


@pytest.fixture
def one_gpu(monkeypatch):
    monkeypatch.setattr(devices, "count_gpus", lambda: 1)


def test_unmeasured_auto_takes_the_gpu_only_for_over_a_minute_of_work(one_gpu):
    machine = SimulatedMachine()
    assert (machine.get_auto_device(19), machine.get_auto_device(21)) == ("cpu", "cuda:0")


def test_auto_follows_the_measured_crossover_whatever_the_scale_of_the_estimate(one_gpu, monkeypatch):
    machine = SimulatedMachine()
    assert machine.check(monkeypatch)["crossover_seconds"] == pytest.approx(5.5)  # 5 + 5.5 / 11
    assert (machine.get_auto_device(5.4), machine.get_auto_device(5.6)) == ("cpu", "cuda:0")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "7")
    assert machine.get_auto_device(5.6) == "cpu"


def test_auto_avoids_a_gpu_that_disagrees_with_the_cpu(one_gpu, monkeypatch):
    machine = SimulatedMachine(gpu_score=1.5)
    differences = machine.check(monkeypatch)["timings"][0]["differences"]
    assert differences == ["score is 1.5 on the GPU and 1 on the CPU"]
    assert machine.get_auto_device(1e6) == "cpu"


def test_a_gpu_that_scales_worse_has_no_crossover():
    assert find_crossover([1, 10], [2, 20], start_seconds=3) == math.inf


def test_the_command_times_a_study_in_the_kernel():
    output = invoke_command("kernels", "check", "workbench", "toy", "bci")
    assert "toy: CPU " in output and "bci" not in output
    assert ("only the CPU is timed" in output) == (", GPU " not in output) == (not devices.count_gpus())
