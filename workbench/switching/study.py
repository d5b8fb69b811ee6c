"""The switching study: select the number of states, test them on held-out data, and describe them."""

from functools import partial

import numpy as np
import xarray as xr

from workbench.core.backend import Backend
from workbench.core.progress import Progress
from workbench.core.recording import SECONDS_PER_UNIT, flatten_features, get_sampling_interval
from workbench.kalman.poisson.counts import validate_counts
from workbench.kalman.sequences import Sequences
from workbench.switching.assessment import Assessment, Blocks
from workbench.switching.hmm import HMM
from workbench.switching.model import SwitchingModel, get_signal_units, to_masked_sequences
from workbench.switching.settings import Settings
from workbench.switching.slds import SwitchingLDS
from workbench.switching.summaries import summarize_behaviour, summarize_states
from workbench.switching.trainer import Trainer

_EM_SETTINGS = ("observations", "stickiness", "restarts", "iterations", "tolerance", "seed")


def build_model(settings: Settings, state_count: int) -> SwitchingModel:
    options = {name: getattr(settings, name) for name in _EM_SETTINGS}
    if settings.model == "slds":
        return SwitchingLDS(state_count, latents=settings.latents, **options)
    return HMM(state_count, lags=settings.lags if settings.model == "arhmm" else 0, **options)


def load_model(result: xr.Dataset) -> SwitchingModel:
    return (SwitchingLDS if "loadings" in result else HMM).from_dataset(result)


def _forecast_last_trial(model: SwitchingModel, data: Sequences, settings: Settings) -> xr.Dataset:
    last_trial = data.select_trials(np.flatnonzero(data.trial_lengths)[-1:])
    forecast = model.forecast(last_trial, settings.horizon, seed=settings.seed).isel(trial=0)
    return forecast.rename({name: f"forecast_{name}" for name in forecast.data_vars})


def run_study(recording: xr.Dataset, settings: Settings, progress: Progress) -> xr.Dataset:
    if not settings.use_inputs:
        recording = recording.drop_vars("inputs", errors="ignore")
    signal, data = flatten_features(recording), to_masked_sequences(recording)
    if is_poisson := build_model(settings, 1).uses_poisson(data, get_signal_units(recording)):
        validate_counts(data)
    build = partial(build_model, settings.replace(observations="poisson" if is_poisson else "gaussian"))

    trainer = Trainer(build(1), Backend(settings.device, "float64"))
    assessment = Assessment(data, Blocks.from_sequences(data, settings.seed), trainer, progress)
    state_count, selection = (
        (settings.states, xr.Dataset())
        if settings.states
        else assessment.select_state_count(settings.max_states)
    )
    test = assessment.test(state_count, settings.surrogates, settings.seed)
    model = build(state_count).fit(recording, device=settings.device, progress=progress)

    inferred, interval = model.infer(data), get_sampling_interval(recording)
    summary = summarize_states(inferred, signal, interval)
    if is_poisson and (time_units := signal["time"].attrs.get("units")) in SECONDS_PER_UNIT:
        rate = summary["state_mean"] / (interval * SECONDS_PER_UNIT[time_units])
        summary["rate"] = rate.assign_attrs(units="spikes/s")
    if not is_poisson and settings.model != "hmm":
        summary["spectrum"] = model.compute_spectra()
    parts = [model.to_dataset(), signal.to_dataset(name="signal"), inferred, summary, selection, test]
    parts.append(_forecast_last_trial(model, data, settings))
    if "behaviour" in recording:
        parts.append(summarize_behaviour(inferred, recording["behaviour"]))
    return xr.merge(parts, compat="override", join="exact", combine_attrs="override")
