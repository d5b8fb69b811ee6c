"""The decoder of behaviour, which averages the methods that cross-validation chooses."""

from dataclasses import replace
from typing import Any, Self

import numpy as np
import xarray as xr

from workbench.core.errors import WorkbenchError
from workbench.core.formatting import format_name_list
from workbench.core.model import Model, to_labelled_recording
from workbench.kalman.decoding.data import Behaviour, Steps, compute_decoding_r2
from workbench.kalman.decoding.ensemble import Ensemble
from workbench.kalman.decoding.validation import evaluate_methods, split_contiguous_folds
from workbench.kalman.labels import label_last_axis, restrict_schema
from workbench.kalman.model import StateSpace
from workbench.kalman.parameters import PARAMETER_AXES
from workbench.kalman.sequences import Sequences, to_sequences, to_trial_array

_PERIODS = {"rad": 2 * np.pi, "radian": 2 * np.pi, "deg": 360.0, "degree": 360.0}


def _get_periods(behaviour: Any, variable_count: int) -> np.ndarray:
    """Return a full turn for each variable whose units are those of an angle, and 0 for the others."""
    if not isinstance(behaviour, xr.DataArray):
        return np.zeros(variable_count)
    units = np.broadcast_to(
        behaviour.coords.get("variable_units", behaviour.attrs.get("units", "")), variable_count
    )
    return np.array([_PERIODS.get(str(unit).lower().removesuffix("s"), 0.0) for unit in units])


def read_behaviour(y: Any, behaviour: Any, data: Sequences) -> Behaviour:
    """Return `behaviour`, or else the recording's, at the valid steps of `data`."""
    if behaviour is None and isinstance(y, xr.Dataset):
        behaviour = y.get("behaviour")
    if behaviour is None:
        raise WorkbenchError("y has no behaviour; pass behaviour=, or a recording that has it")
    x, _ = to_trial_array(behaviour, "behaviour")
    if x.shape[:2] != (shape := data.y.shape[:2]):
        raise WorkbenchError(f"behaviour has (trials, steps) {x.shape[:2]} but y has {shape}")
    labelled = label_last_axis(behaviour, "variable")
    names = None if labelled is None else labelled["variable"].values.tolist()
    values = x[data.mask.is_valid]
    values[np.isnan(values).any(axis=1)] = np.nan
    return Behaviour(values, _get_periods(behaviour, x.shape[2]), names)


def _infer_steps(y: Any, dynamics: StateSpace | None) -> tuple[Sequences, Steps]:
    data = to_sequences(y, use_inputs=bool(dynamics and dynamics.inputs))
    latents = None if dynamics is None else dynamics.infer_posterior(data, smooth=False)[0].mean
    return data, Steps.from_sequences(data, latents)


class Decoder(Model):
    """A causal decoder of behaviour. `fit` and `from_dataset` return a fitted one.

    Its methods are a Kalman filter, a Wiener filter, a readout of the latent states and, for spike counts, a
    Bayesian filter. For each variable, cross-validation chooses which of them to average.

    Parameters
    ----------
    model : StateSpace, optional
        The Kalman method's model, whose states are the behaviour, in the data's units.
    variables : list, optional
        The names of the behavioural variables.
    ensemble : optional
        The fitted methods and their weights. Without it, the decoder is the Kalman filter alone.
    dynamics : StateSpace, optional
        The model of the signal whose filtered states are read out.
    """

    def __init__(
        self,
        model: StateSpace | None = None,
        variables: list[Any] | None = None,
        ensemble: Ensemble | None = None,
        dynamics: StateSpace | None = None,
    ) -> None:
        self.model, self.variables, self.ensemble, self.dynamics = model, variables, ensemble, dynamics
        if model is not None:
            self.schema = model.schema

    @classmethod
    def fit(
        cls,
        y: Any,
        behaviour: Any = None,
        *,
        dynamics: StateSpace | None = None,
        folds: int = 5,
        seed: int = 0,
    ) -> Self:
        """Fit a new decoder. Call it on the class or on an instance, which is unchanged.

        Parameters
        ----------
        y : recording or array_like
            The observations, in any form that `StateSpace` accepts.
        behaviour : array_like, optional
            (time, variable) or (trial, time, variable), with NaN where unknown. By default, the recording's.
            A variable whose units are radians or degrees is decoded as an angle.
        dynamics : StateSpace, optional
            A model of the signal, with its channels in the same order. It adds the latent readout.
        folds : int, default 5
            The number of contiguous folds on which the methods are chosen. At least 3 are used.
        seed : int, default 0
            The seed of the latent readout's hidden layer.

        Returns
        -------
        Decoder
            The fitted decoder.
        """
        y = y if (recording := to_labelled_recording(y)) is None else recording
        data, steps = _infer_steps(y, dynamics)
        targets = read_behaviour(y, behaviour, data)
        evaluations = evaluate_methods(steps, targets, split_contiguous_folds(steps, targets, folds), seed)
        ensemble = Ensemble.from_evaluations(evaluations, targets)
        model = ensemble.methods["kalman"].model
        model.schema = restrict_schema(data.schema, model.channels, 0)
        return cls(model, targets.names, ensemble, dynamics)

    def decode(self, y: Any) -> xr.Dataset:
        """Return the Kalman method's distribution of the behaviour. `predict` is usually more accurate.

        Parameters
        ----------
        y : recording or array_like
            The observations.

        Returns
        -------
        xarray.Dataset
            The output of `StateSpace.filter`, whose states are the behavioural variables.
        """
        model, data = self._get_fitted_model(), to_sequences(self._align(y), use_inputs=False)
        if self.ensemble and (lag := self.ensemble.methods["kalman"].lag):
            delayed = np.pad(data.y, ((0, 0), (lag, 0), (0, 0)), constant_values=np.nan)[:, :-lag]
            data = replace(data, y=np.ascontiguousarray(delayed))
        return model.filter(data)

    def predict(self, y: Any) -> xr.DataArray:
        """Return the estimated behaviour at each step, given the signal up to that step.

        Parameters
        ----------
        y : recording or array_like
            The observations.

        Returns
        -------
        xarray.DataArray
            (trial, time, variable), in the behaviour's units.
        """
        if self.ensemble is None:
            decoded = self.decode(y)["state_mean"].rename("behaviour").rename(state="variable")
        else:
            data, steps = _infer_steps(self._align(y), self.dynamics)
            if (count := steps.signal.shape[1]) != (expected := self._get_fitted_model().channels):
                raise WorkbenchError(f"y has {count} channels, but the decoder has {expected}")
            values = np.full((*data.y.shape[:2], len(self.ensemble.periods)), np.nan)
            values[data.mask.is_valid] = self.ensemble.decode(steps)
            coords = data.get_coords("trial", "time")
            decoded = xr.DataArray(values, coords, ("trial", "time", "variable"), name="behaviour")
        return decoded if self.variables is None else decoded.assign_coords(variable=self.variables)

    def score(self, y: Any, behaviour: Any = None) -> float:
        """Return the R² of `predict`, averaged over the behavioural variables that vary.

        Parameters
        ----------
        y : recording or array_like
            The observations.
        behaviour : array_like, optional
            The true values. By default, the recording's. Named variables are matched by name.

        Returns
        -------
        float
            1 is perfect, and 0 is the score of the behaviour's mean.
        """
        y = self._align(y)
        data = to_sequences(y, use_inputs=False)
        decoded = self.predict(y).values[data.mask.is_valid]
        targets = read_behaviour(y, behaviour, data)
        x, names = targets.values, targets.names
        if names and self.variables:
            if absent := [name for name in self.variables if name not in names]:
                raise WorkbenchError(f"behaviour lacks the decoder's variables {format_name_list(absent)}")
            x = x[..., [names.index(name) for name in self.variables]]
        if x.shape != decoded.shape:
            raise WorkbenchError(
                f"behaviour has {x.shape[1]} variables but the decoder has {decoded.shape[1]}"
            )
        targets = Behaviour(x, self.ensemble.periods if self.ensemble else np.zeros(x.shape[1]))
        if not targets.is_known.any() or np.isnan(r2 := compute_decoding_r2(targets, decoded)).all():
            raise WorkbenchError("every variable of behaviour is constant or missing, so R² is undefined")
        return float(np.nanmean(r2))

    @classmethod
    def from_dataset(cls, dataset: xr.Dataset) -> Self:
        """Rebuild a stored decoder.

        Parameters
        ----------
        dataset : xarray.Dataset
            The output of ``to_dataset``, or a Kalman result, whose decoder is fitted to all its trials.

        Returns
        -------
        Decoder
            The fitted decoder.
        """
        return cls._deserialize(dataset)  # StateSpace validates the format and reads the schema

    @classmethod
    def _deserialize(cls, dataset: xr.Dataset) -> Self:
        if "decoder_A" not in dataset:
            raise WorkbenchError("this result has no decoder, because its recording had no behaviour")
        names = {f"decoder_{name}": name for name in PARAMETER_AXES if f"decoder_{name}" in dataset}
        model = StateSpace.from_dataset(dataset.drop_vars(PARAMETER_AXES, errors="ignore").rename(names))
        variables = dataset["variable"].values.tolist() if "variable" in dataset.coords else None
        ensemble = Ensemble.from_dataset(dataset, model) if "decoder_weight" in dataset else None
        dynamics = StateSpace.from_dataset(dataset) if ensemble and "latent" in ensemble.methods else None
        return cls(model, variables, ensemble, dynamics)

    def _serialize(self) -> xr.Dataset:
        dataset = self._get_fitted_model().to_dataset()
        dataset = dataset.rename({name: f"decoder_{name}" for name in dataset})
        dataset = dataset.rename_dims(state="variable", state_column="variable_column")
        for component in (self.ensemble, self.dynamics):
            if component is not None:
                dataset.update(component.to_dataset())
        return dataset if self.variables is None else dataset.assign_coords(variable=self.variables)

    def _get_fitted_model(self) -> StateSpace:
        if self.model is None:
            raise WorkbenchError("this Decoder is not fitted; use the one that Decoder.fit returns")
        return self.model
