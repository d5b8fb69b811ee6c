"""The settings of the switching study."""

from typing import TYPE_CHECKING

import param

from workbench.core.settings import ScreenedSettings

if TYPE_CHECKING:
    import xarray as xr


class Settings(ScreenedSettings):
    uses_gpu = True
    device_check = ({"states": 3, "restarts": 16}, {"states": 3, "restarts": 256})
    memory_setting = "states"
    primary_settings = ("model", "states")

    model = param.Selector(
        objects=["hmm", "arhmm", "slds"],
        doc="A hidden Markov model, an autoregressive one, or a switching linear dynamical system.",
    )
    states = param.Integer(
        None, bounds=(1, 100), doc="The number of discrete states. By default, cross-validation selects it."
    )
    max_states = param.Integer(12, bounds=(1, 100), doc="The most states that cross-validation tries.")
    observations = param.Selector(
        objects=["auto", "gaussian", "poisson"],
        doc="The distribution of the signal. With hmm and slds, auto takes Poisson for spike counts.",
    )
    lags = param.Integer(2, bounds=(1, 100), doc="The order of each state's autoregression, for arhmm.")
    latents = param.Integer(
        4, bounds=(1, 64), doc="The number of continuous latents, for slds. It is at most the channel count."
    )
    stickiness = param.Number(
        5.0, bounds=(0, None), doc="The number of self-transitions that the prior adds to each state."
    )
    restarts = param.Integer(4, bounds=(1, 1000), doc="The number of starting points of each fit.")
    iterations = param.Integer(
        200, bounds=(1, 100_000), doc="The maximum number of EM iterations in one fit."
    )
    tolerance = param.Number(
        1e-5, bounds=(0, None), doc="EM stops when an iteration gains less than this, in nats per value."
    )
    surrogates = param.Integer(3, bounds=(1, 1000), doc="The number of surrogates in the control.")
    horizon = param.Integer(20, bounds=(1, 10_000), doc="How many steps to forecast after the last trial.")
    use_inputs = param.Boolean(True, doc="Let each state have its own response to the recording's inputs.")

    def estimate_cpu_seconds(self, recording: "xr.Dataset | None") -> float:
        """Return the number of EM iterations in the study times the cost of one, from measured constants."""
        if recording is None:
            return 0.0
        signal = recording["signal"]
        step_count = signal.sizes["trial"] * signal.sizes["time"]
        channels, states = signal.size / max(step_count, 1), self.states or (self.max_states + 1) / 2
        has_counts = signal.attrs.get("units") == "spikes per bin" or signal.dtype.kind == "u"
        is_poisson = self.observations == "poisson" or (self.observations == "auto" and has_counts)
        iteration_count = 9 * self.restarts + min(self.iterations, 30)
        if self.model == "slds":
            n, iteration_count = min(self.latents, channels), 45 + min(self.iterations, 120)
            step_nanoseconds = 800 + 20 * n**2 + n**3 + channels * (30 + n**2) * (1 if is_poisson else 0.2)
        elif self.model == "hmm" and is_poisson:
            step_nanoseconds = channels * (2 + 0.2 * states)
        else:
            width = 1 + channels * (1 + self.lags * (self.model == "arhmm"))
            step_nanoseconds = states * width * (1 + 0.04 * width)
        iteration_seconds = 3e-4 + 1e-9 * step_count * (step_nanoseconds + 60 + states**2)
        # A fit to a fraction of the steps counts as that fraction. Selection tries about six state counts.
        fit_count = 1 + 0.75 * (2 + self.surrogates) + (0 if self.states else 1.5 * min(self.max_states, 6))
        return fit_count * iteration_count * iteration_seconds
