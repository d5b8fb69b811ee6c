"""The fitted methods that a `Decoder` averages, and their storage."""

import itertools
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import xarray as xr

from workbench.kalman.decoding.bayesian import BayesianDecoder
from workbench.kalman.decoding.data import Behaviour, Steps, combine_estimates
from workbench.kalman.decoding.ridge import HistoryFeatures, LatentFeatures, RidgeDecoder
from workbench.kalman.decoding.supervised import KalmanDecoder
from workbench.kalman.decoding.validation import MethodEvaluation, select_method_weights
from workbench.kalman.model import StateSpace

_FEATURE_CLASSES: dict[str, Any] = {"wiener": HistoryFeatures, "latent": LatentFeatures}


@dataclass(frozen=True)
class Ensemble:
    methods: dict[str, Any]
    weights: np.ndarray  # (method, variable); each column sums to 1
    periods: np.ndarray  # (variable,)

    @classmethod
    def from_evaluations(cls, evaluations: dict[str, MethodEvaluation], behaviour: Behaviour) -> Self:
        estimates = np.array([evaluation.decoded for evaluation in evaluations.values()])
        weights = select_method_weights(estimates, behaviour, np.arange(estimates.shape[1]))
        return cls({name: e.decoder for name, e in evaluations.items()}, weights, behaviour.periods)

    def decode(self, steps: Steps) -> np.ndarray:
        rows, is_used = np.arange(len(steps.signal)), self.weights.sum(axis=1) > 0
        methods = itertools.compress(self.methods.values(), is_used)
        estimates = np.array([method.decode(steps, rows) for method in methods])
        return combine_estimates(estimates, self.weights[is_used], self.periods)

    def to_dataset(self) -> xr.Dataset:
        """Return everything but the Kalman method's model, which `Decoder` stores."""
        variables: dict[str, Any] = {
            "decoder_weight": (("decoder_method", "variable"), self.weights),
            "decoder_period": ("variable", self.periods),
            "decoder_lag": self.methods["kalman"].lag,
        }
        for name in self.methods.keys() - {"kalman"}:
            method = self.methods[name]
            is_ridge = name in _FEATURE_CLASSES
            fields = method.features._asdict() | {"weights": method.weights} if is_ridge else method._asdict()
            for field, array in fields.items():
                key = f"decoder_{name}_{field}"
                variables[key] = [f"{key}_{axis}" for axis in range(np.ndim(array))], array
        return xr.Dataset(dict(sorted(variables.items())), {"decoder_method": list(self.methods)})

    @classmethod
    def from_dataset(cls, dataset: xr.Dataset, kalman_model: StateSpace) -> Self:
        def read_fields(name: str, fields: tuple[str, ...]) -> list[Any]:
            return [dataset[f"decoder_{name}_{field}"].values for field in fields]

        periods, methods = dataset["decoder_period"].values, dict[str, Any]()
        for name in dataset["decoder_method"].values.tolist():
            if feature_class := _FEATURE_CLASSES.get(name):
                *features, weights = read_fields(name, (*feature_class._fields, "weights"))
                methods[name] = RidgeDecoder(feature_class(*features), weights, periods)
            elif name == "bayesian":
                methods[name] = BayesianDecoder(*read_fields(name, BayesianDecoder._fields))
            else:
                methods[name] = KalmanDecoder(kalman_model, int(dataset["decoder_lag"]))
        return cls(methods, dataset["decoder_weight"].values, periods)
