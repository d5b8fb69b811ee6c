"""The settings of the Kalman study."""

import math
from typing import TYPE_CHECKING

import param

from workbench.core.errors import WorkbenchError
from workbench.core.settings import ScreenedSettings

if TYPE_CHECKING:
    import xarray as xr

STRUCTURES = ("auto", "shared", "subspace", "autoregressive")


def estimate_em_seconds(shape: tuple[int, ...], state_count: int, iteration_count: int) -> float:
    """Return the approximate time of Gaussian EM on one core, for a (trial, time, channel) `shape`."""
    step_seconds = 2e-7 + 4e-10 * (state_count + 10) * (state_count + math.prod(shape[2:]))
    covariance_seconds = 2e-9 * min(shape[1], 100) * state_count**3  # until they converge
    return iteration_count * (1e-3 + covariance_seconds + shape[0] * shape[1] * step_seconds)


class Settings(ScreenedSettings):
    memory_setting = "states"
    primary_settings = ("states", "horizon")
    uses_gpu = True
    device_check = (
        {"states": 4, "iterations": 200, "tolerance": 0},
        {"states": 31, "iterations": 200, "tolerance": 0},
    )

    states = param.Integer(
        None, bounds=(1, 256), doc="The number of latent states. By default, cross-validation selects it."
    )
    observations = param.Selector(
        objects=["auto", "gaussian", "poisson"],
        doc="The observation model. auto is poisson for spike counts, if structure and noise allow it.",
    )
    readout = param.Selector(
        objects=["auto", "linear"],
        doc="For counts, auto trains a nonlinear readout and keeps it if validation prefers it.",
    )
    structure = param.Selector(
        objects=list(STRUCTURES),
        doc="The model's structure. auto selects it by cross-validation, or is shared if states is set.",
    )
    horizon = param.Integer(
        10, bounds=(1, 10_000), softbounds=(1, 50), doc="How many steps ahead to forecast."
    )
    iterations = param.Integer(
        100, bounds=(0, 1_000_000), doc="The maximum number of EM iterations in one fit."
    )
    tolerance = param.Number(
        1e-5,
        bounds=(0, None),
        doc="EM stops when an iteration gains less than this, in nats per observed value.",
    )
    noise = param.Selector(
        objects=["diagonal", "full"],
        doc="Whether the observation noise of shared latents may be correlated between channels.",
    )
    use_inputs = param.Boolean(True, doc="Let the recording's inputs drive the states and the channels.")
    held_out = param.Number(
        0.25,
        bounds=(0.05, 0.5),
        doc="The final fraction of the recording, which the backtest forecasts but never fits.",
    )
    folds = param.Integer(
        5, bounds=(2, 100), doc="Contiguous cross-validation folds of the decoder; at least 3 are used."
    )

    @property
    def supports_poisson(self) -> bool:
        return self.structure in ("auto", "shared") and self.noise == "diagonal"

    def estimate_cpu_seconds(self, recording: "xr.Dataset | None") -> float:
        if recording is None:
            return 1.0
        signal = recording["signal"]
        step_count, channel_count = math.prod(signal.shape[:2]), math.prod(signal.shape[2:])
        has_counts = signal.attrs.get("units") == "spikes per bin" or signal.dtype.kind == "u"
        if self.observations == "poisson" or (self.observations == "auto" and has_counts):
            # Fits use a bounded sample of the values, and inference all of them.
            value_count = step_count * (channel_count + 100)
            search_seconds = 0 if self.states else min(2e-5 * value_count, 30)
            return 1 + search_seconds + 8e-6 * min(value_count, 2**25) + 5e-7 * value_count
        seconds = 0.5 + estimate_em_seconds(signal.shape, self.states or 16, 2 * self.iterations)
        return seconds + (0 if self.states else min(2e-4 * step_count * channel_count, 60))

    def validate(self) -> None:
        super().validate()
        if self.observations == "poisson" and not self.supports_poisson:
            raise WorkbenchError(
                "observations=poisson needs shared latents with diagonal noise, "
                f"but structure={self.structure} and noise={self.noise}"
            )
