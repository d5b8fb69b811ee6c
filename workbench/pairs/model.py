"""The pair operator as a model of recordings in the data's units."""

import json
from typing import Any, Self

import numpy as np
import torch
import xarray as xr
from torch import Tensor, nn

from workbench.core.backend import to_numpy
from workbench.core.devices import select_device
from workbench.core.errors import WorkbenchError, make_choice_error
from workbench.core.model import Model
from workbench.core.progress import Progress
from workbench.core.recording import as_recording, get_trial_lengths
from workbench.core.schema import RecordingSchema
from workbench.pairs.dataset import StandardizedDataset, compute_past_mean, project_stimulus
from workbench.pairs.fitting import limit_threads, train_operator
from workbench.pairs.imputation import encode_missing
from workbench.pairs.layers import shift_steps
from workbench.pairs.network import PairNetwork, Prediction
from workbench.pairs.settings import TASKS, Settings
from workbench.pairs.split import make_split
from workbench.pairs.tasks import WARM_UP_STEPS, Task

_SCALING_VARIABLES = (
    "parcel_mean",
    "parcel_scale",
    "stimulus_mean",
    "stimulus_autocorrelation",
    "stimulus_projection",
)


class PairOperator(Model, nn.Module):
    """A low-rank model of predictive coupling between fMRI parcels.

    `fit`, `predict` and `score` take recordings in the data's units. It is also a ``torch.nn.Module``,
    whose `forward` takes standardised tensors.

    Parameters
    ----------
    task : {"forecast", "masked", "stimulus"}, default "forecast"
        Whether to predict the next step, each parcel from the others, or the signal from the stimulus.
    **settings
        Settings of the pairs study, such as ``pair_rank`` and ``epochs``. `task` replaces ``tasks``.
    """

    def __init__(self, task: str = "forecast", **settings: Any) -> None:
        nn.Module.__init__(self)
        if task not in TASKS:
            raise make_choice_error("task", task, TASKS)
        self.task, self.settings = task, Settings(**(settings | {"tasks": [task]}))
        self.network: PairNetwork | None = None
        self._scaling = xr.Dataset()

    @classmethod
    def from_result(cls, result: xr.Dataset, task: str = "forecast") -> Self:
        """Return the trained model of one task.

        Parameters
        ----------
        result : xarray.Dataset
            A result of the pairs study.
        task : str, default "forecast"
            One of the result's tasks.

        Returns
        -------
        PairOperator
            The fitted model, on the CPU.
        """
        return cls.from_dataset(result, task)

    def fit(self, recording: Any) -> Self:
        """Train on the study's split of a recording, without the leakage audit or the neural baselines.

        The validation set selects penalties, the rank and the epoch. The test set is not trained on.

        Parameters
        ----------
        recording : xarray.Dataset or array_like
            The signal, (trial, time, channel), with NaN for missing values, and any ``inputs``.

        Returns
        -------
        PairOperator
            This model, on the CPU.
        """
        recording = as_recording(recording)
        settings = self.settings.replace(device=select_device(self.settings, recording))
        split = make_split(recording, settings.hold_out, settings.seed)
        dataset = StandardizedDataset(recording, split, settings.uses_inputs(), settings.stimulus_shift)
        task = Task.from_settings(self.task, dataset, settings)
        with limit_threads(dataset.parcels):
            self.network = train_operator(task, settings, Progress()).cpu().requires_grad_()
        coords = {"parcel": dataset.names, "left_out_parcel": np.array(list(dataset.left_out), str)}
        self._scaling = xr.Dataset(dataset.get_scaling_variables(), coords)
        self._learn_schema(recording)
        return self

    def forward(self, signal: Tensor, stimulus: Tensor | None = None) -> Prediction:
        """Return the predictions made at each step, from that step and earlier ones.

        Parameters
        ----------
        signal : torch.Tensor
            The standardised signal, (window, time, parcel), with 0 for missing values.
        stimulus : torch.Tensor, optional
            The projected stimulus, (window, time, feature), if the model was trained with one.

        Returns
        -------
        Prediction
            ``mean``, (horizon, window, time, parcel), and ``log_variance``, which broadcasts against it.
        """
        return self._get_network()(signal, stimulus)

    def predict(self, recording: Any) -> xr.DataArray:
        """Predict each step of a recording. A forecast uses only the signal at earlier steps.

        Parameters
        ----------
        recording : xarray.Dataset or array_like
            The signal, (trial, time, channel), and ``inputs`` if the model was trained with them.

        Returns
        -------
        xarray.DataArray
            Shape (trial, time, channel), in the data's units, for the parcels that were not left out.
            Padding, a forecast's first step, and steps of the stimulus task with no visible feature are NaN.
        """
        return self._predict_aligned(self._align_parcels(recording))

    def score(self, recording: Any) -> float:
        """Return the negative mean squared error of `predict`, after each trial's 4 warm-up steps.

        Parameters
        ----------
        recording : xarray.Dataset or array_like
            As for `predict`. Missing values are not scored.

        Returns
        -------
        float
            In units of the training variance. Higher is better.
        """
        recording = self._align_parcels(recording)
        errors = recording["signal"].values - self._predict_aligned(recording).values
        errors = errors[:, WARM_UP_STEPS + (self.task == "forecast") :] / self._scaling["parcel_scale"].values
        if np.isnan(errors).all():
            raise WorkbenchError(f"the recording has no values to score after {WARM_UP_STEPS} warm-up steps")
        return -float(np.nanmean(errors**2))

    def _get_network(self) -> PairNetwork:
        if self.network is None:
            raise WorkbenchError("this PairOperator is not fitted; call fit, or use wb.load_model")
        return self.network

    def _align_parcels(self, data: Any) -> xr.Dataset:
        """Return `data` as a recording whose channels are the model's parcels, and validate its inputs."""
        network, recording = self._get_network(), self._align(as_recording(data))
        parcels = self._scaling["parcel"].values
        channel_count = len(parcels) + self._scaling.sizes["left_out_parcel"]
        are_indices = self.schema.channels is None and set(parcels.tolist()) <= set(range(channel_count))
        if are_indices and "channel" not in recording.coords and recording.sizes["channel"] == channel_count:
            recording = recording.assign_coords(channel=np.arange(channel_count))
        input_count = recording.sizes["input"] if "inputs" in recording else 0
        if network.features and input_count != (expected_count := self._scaling.sizes["input"]):
            raise WorkbenchError(
                f"the recording has {input_count} inputs, but the model was trained with {expected_count}"
            )
        return RecordingSchema(channels=parcels.tolist()).align(recording)

    def _prepare_stimulus(self, centered: np.ndarray) -> Tensor:
        """Return the projected and delayed stimulus. With no stored autocorrelation, NaN is the mean."""
        autocorrelation = np.asarray(
            self._scaling.get("stimulus_autocorrelation", np.zeros_like(centered[:1]))
        )
        stimulus = project_stimulus(centered, autocorrelation, self._scaling["stimulus_projection"].values)
        return shift_steps(torch.from_numpy(stimulus), self.settings.get_stimulus_delay(self.task))

    @torch.no_grad()
    def _predict_aligned(self, recording: xr.Dataset) -> xr.DataArray:
        network, signal, scaling = self._get_network(), recording["signal"], self._scaling
        mean, scale = scaling["parcel_mean"].values, scaling["parcel_scale"].values
        horizon, predictions = int(self.task == "forecast"), np.full(signal.shape, np.nan)
        for trial, length in enumerate(get_trial_lengths(recording)):
            if length <= horizon:
                continue
            values = np.ascontiguousarray(signal.variable[trial, :length].values)
            offset = compute_past_mean(values) if scaling["parcel_mean"].attrs["running_level"] else mean
            signal_tensor, stimulus = torch.from_numpy(encode_missing((values - offset) / scale)), None
            if network.features:
                inputs = recording["inputs"].variable[trial, :length].values - scaling["stimulus_mean"].values
                stimulus = self._prepare_stimulus(inputs)[None].to(network.log_variance)
            output = network.predict_mean(signal_tensor[None].to(network.log_variance), stimulus)
            z_scores = to_numpy(shift_steps(output[0, 0], horizon))
            prediction = np.where(np.isnan(offset), mean, offset) + scale * z_scores
            if self.task == "stimulus":
                delay = self.settings.get_stimulus_delay(self.task)
                prediction[delay:][np.isnan(inputs).all(axis=1)[: max(0, length - delay)]] = np.nan
            predictions[trial, horizon:length] = prediction[horizon:]
        return signal.copy(data=predictions).rename("predicted")

    def _serialize(self) -> xr.Dataset:
        dataset = self._scaling.assign(self._get_network().to_variables())
        return dataset.assign_attrs(settings=json.dumps(self.settings.to_dict()))

    @classmethod
    def _deserialize(cls, dataset: xr.Dataset, task: str | None = None) -> Self:
        trained_tasks = [name for name in TASKS if f"{name}_model" in dataset]
        if not trained_tasks:
            raise WorkbenchError("this dataset holds no trained pair operator")
        if (task := task or trained_tasks[0]) not in trained_tasks:
            raise make_choice_error("trained task", task, trained_tasks)
        settings = json.loads(dataset.attrs["settings"])
        model = cls(task, **{name: settings[name] for name in settings.keys() - {"tasks", "device"}})
        model.network = PairNetwork.from_variables(dataset, task)
        variables = {name: dataset[name].variable for name in _SCALING_VARIABLES if name in dataset}
        coords = {name: dataset[name].values for name in ("parcel", "left_out_parcel")}
        model._scaling = xr.Dataset(variables, coords)
        return model


def load_model(result: xr.Dataset) -> PairOperator:
    """Return the model of the first task that `result` has, in the order forecast, masked, stimulus."""
    return PairOperator.from_dataset(result)
