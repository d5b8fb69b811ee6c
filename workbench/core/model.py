"""The interface that every fitted model has."""

import inspect
from abc import ABC, abstractmethod
from typing import Any, ClassVar, Self

import pandas as pd
import xarray as xr

from workbench.core.errors import make_choice_error
from workbench.core.recording import as_recording
from workbench.core.schema import RecordingSchema
from workbench.core.validation import validate_format_version

_VARIADIC = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)


def to_labelled_recording(data: Any) -> xr.Dataset | None:
    """Return an xarray object, or a pandas object indexed by time, as a recording; None for bare arrays."""
    if isinstance(data, pd.Series | pd.DataFrame):
        data = xr.DataArray(data, dims=("time", "channel")[: data.ndim])
    return as_recording(data) if isinstance(data, xr.Dataset | xr.DataArray) else None


class Model(ABC):
    """The base class of the models that `workbench.load_model` returns.

    A model takes recordings or arrays in the data's units, and does its own scaling. It matches channels by
    name: one that the model knows and the recording lacks is missing. No channel in common, or another
    sampling interval, is an error. Arrays without names are matched by position.

    A subclass implements `fit`, `predict`, `score`, ``_serialize`` and ``_deserialize``. It passes the
    training data through ``_learn_schema``, and all other data through ``_align``.

    Attributes
    ----------
    schema : RecordingSchema
        The channel names and the sampling interval of the training data.
    """

    format_version: ClassVar[int] = 1
    schema: RecordingSchema = RecordingSchema()

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        model = super().__new__(cls)
        model._constructor_arguments = args, kwargs
        return model

    _constructor_arguments: tuple[tuple[Any, ...], dict[str, Any]]

    @abstractmethod
    def fit(self, *args: Any, **kwargs: Any) -> Any:
        """Fit to a recording, and return the fitted model."""

    @abstractmethod
    def predict(self, *args: Any, **kwargs: Any) -> Any:
        """Return predictions for a recording as labelled xarray, in the data's units."""

    @abstractmethod
    def score(self, *args: Any, **kwargs: Any) -> float:
        """Return one number for how well the model describes a recording. Higher is better."""

    @abstractmethod
    def _serialize(self) -> xr.Dataset:
        """Return the fitted parameters as plain arrays."""

    @classmethod
    @abstractmethod
    def _deserialize(cls, dataset: xr.Dataset, *args: Any, **kwargs: Any) -> Self:
        """Return the model whose `_serialize` output is in `dataset`."""

    def to_dataset(self, *args: Any, **kwargs: Any) -> xr.Dataset:
        """Return the model as plain arrays, which `workbench.save` writes and `from_dataset` reads.

        Returns
        -------
        xarray.Dataset
            The parameters, with the format version and the schema as attributes.
        """
        dataset = self._serialize(*args, **kwargs)
        return dataset.assign_attrs(self.schema.to_attrs(), model_format=self.format_version)

    @classmethod
    def from_dataset(cls, dataset: xr.Dataset, *args: Any, **kwargs: Any) -> Self:
        """Rebuild a stored model.

        Parameters
        ----------
        dataset : xarray.Dataset
            The output of `to_dataset`, or a result of the model's study.
        *args, **kwargs
            Options that the model's class documents, such as ``device``.

        Returns
        -------
        Model
            The fitted model.
        """
        validate_format_version("model", dataset.attrs.get("model_format", 1), cls.format_version)
        model = cls._deserialize(dataset, *args, **kwargs)
        model.schema = RecordingSchema.from_dataset(dataset)
        return model

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """Return the constructor's arguments, as scikit-learn's estimators do.

        Parameters
        ----------
        deep : bool, default True
            Ignored, because models are not nested.

        Returns
        -------
        dict
            The arguments by name, with the defaults of those that the signature declares.
        """
        args, kwargs = self._constructor_arguments
        signature = inspect.signature(self.__init__)  # type: ignore[misc]
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        names = [name for name, parameter in signature.parameters.items() if parameter.kind not in _VARIADIC]
        return {name: bound.arguments[name] for name in names} | kwargs

    def set_params(self, **params: Any) -> Self:
        """Reinitialise the model with some constructor arguments changed. This discards its fit.

        Parameters
        ----------
        **params
            The arguments to change.

        Returns
        -------
        Model
            This model. It is unchanged if an argument is invalid.
        """
        current = self.get_params()
        parameters = inspect.signature(self.__init__).parameters.values()  # type: ignore[misc]
        if not any(parameter.kind in _VARIADIC for parameter in parameters):
            for name in params.keys() - current.keys():
                raise make_choice_error("parameter", name, current)
        self.__dict__ = type(self)(**(current | params)).__dict__
        return self

    def _learn_schema(self, data: Any) -> Any:
        """Store the schema of the training `data`, and return them, as a recording if they are labelled."""
        recording = to_labelled_recording(data)
        self.schema = RecordingSchema() if recording is None else RecordingSchema.from_recording(recording)
        return data if recording is None else recording

    def _align(self, data: Any) -> Any:
        """Return labelled `data` as a recording that matches the schema. Bare arrays are unchanged."""
        recording = to_labelled_recording(data)
        return data if recording is None else self.schema.align(recording)
