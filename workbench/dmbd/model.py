"""Dynamic Markov blanket discovery (Beck and Ramstead 2025), as a library.

    x[t+1] = A x[t] + B u[t] + b + w
    y_i[t] = C[k] x[t] + D[k] r_i[t] + d[k] + v,   k = role_i[t]
    role_i[t+1] ~ P[role_i[t], :]

``A`` and ``P`` connect the interior of an object to the environment only through its boundary.
"""

import hashlib
import json
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np
import xarray as xr

from workbench.core.backend import Backend
from workbench.core.devices import select_device
from workbench.core.errors import WorkbenchError
from workbench.core.model import Model
from workbench.core.progress import SILENT, Progress
from workbench.core.settings import format_value
from workbench.core.threads import limit_blas_threads
from workbench.core.validation import validate_integers, validate_size
from workbench.dmbd.data import RawData, StandardizedData, Standardizers, to_part_recording, validate_inputs
from workbench.dmbd.e_step import LatentMoments
from workbench.dmbd.labelling import (
    build_labels,
    build_preview,
    compare_restarts,
    predict_parts,
    predict_role_means,
    sort_classes,
)
from workbench.dmbd.memory import validate_memory
from workbench.dmbd.parameters import ModelSpec, SufficientStatistics
from workbench.dmbd.preprocessing import match_features, match_parts, prepare_training_data
from workbench.dmbd.problem import Fit, InferenceProblem, to_host
from workbench.dmbd.restarts import create_restarts, run_restarts
from workbench.dmbd.sampling import sample_recording
from workbench.dmbd.serialization import compute_parameters, pack_statistics, unpack_statistics
from workbench.dmbd.settings import Settings
from workbench.dmbd.structure import Structure


def _hash_data(data: StandardizedData) -> str:
    digest = hashlib.sha256(repr(data.values.shape).encode())
    for array in (data.values, data.controls):
        digest.update(np.ascontiguousarray(array).data)
    return digest.hexdigest()


class _FittedState(NamedTuple):
    statistics: SufficientStatistics
    standardizers: Standardizers
    features: list[str]
    regressor_features: list[str]  # in the order of the columns of D
    part_count: int
    data_hash: str  # of the data last fitted, to which `latents` belong
    latents: LatentMoments | None = None
    earlier_statistics: SufficientStatistics | None = None  # the contribution of other data to `statistics`


class _PreparedData(NamedTuple):
    recording: xr.Dataset
    raw: RawData
    problem: InferenceProblem
    fit: Fit
    data_hash: str


class DMBD(Model):
    """Dynamic Markov blanket discovery, fitted by variational Bayes.

    Features match by name. Parts match by name if ``transitions="per_part"``; otherwise they are
    exchangeable, and new data may have any parts.

    Parameters
    ----------
    **settings
        The study's settings, such as ``roles``, ``latents``, ``objects`` and ``restarts``. Here,
        ``inputs_as`` defaults to ``"nothing"``, and ``surrogates`` has no effect.

    Attributes
    ----------
    elbo : numpy.ndarray
        The evidence lower bound (ELBO) at each iteration, in nats.
    restarts : xarray.Dataset
        Each restart's ELBO, and its agreement with the best.
    """

    def __init__(self, **settings: Any) -> None:
        self.settings = Settings(**{"inputs_as": "nothing", **settings})
        self.structure = Structure.from_counts(
            self.settings.roles, self.settings.latents, self.settings.objects
        )
        self.elbo = np.empty(0)
        self.restarts = xr.Dataset()
        self._state: _FittedState | None = None

    def __repr__(self) -> str:
        names = "roles", "latents", "objects"
        sizes = ", ".join(f"{name}={getattr(self.settings, name)}" for name in names)
        return f"DMBD({sizes}{'' if self._state else ', not fitted'})"

    def fit(self, y: Any, u: Any = None, r: Any = None, *, progress: Progress = SILENT) -> Self:
        """Fit from new initialisations, and keep the restart with the highest ELBO.

        Parameters
        ----------
        y : xarray.Dataset, array or list of arrays
            Shape (trial, time, part, feature), in any units, with NaN for missing data.
        u : array, optional
            Controls, (trial, time, control). ``u[t]`` drives the step to t + 1.
        r : array, optional
            Regressors, (trial, time, regressor) for all parts, or (trial, time, part, regressor).
        progress : Progress, optional
            Receives updates and checkpoints.

        Returns
        -------
        DMBD
            This model.
        """
        source, settings = to_part_recording(y), self.settings
        recording, raw, regressors = prepare_training_data(source, settings, u, r)
        validate_memory(raw.y.shape, raw.r.shape[3], self.structure, settings)
        if raw.trial_lengths.max() < 2:
            raise WorkbenchError(
                f"the signal, of shape {raw.y.shape}, has no trial of 2 steps; time is its second axis"
            )
        standardizers = Standardizers.fit(raw, settings.dynamics_bias, settings.emission_bias)
        backend = Backend(select_device(settings, source), "float64")
        problem = InferenceProblem.from_raw(raw, standardizers, settings, backend)
        if (
            sample_count := problem.data.observed_count // problem.spec.feature_count
        ) < problem.spec.role_count:
            raise WorkbenchError(
                f"roles={format_value(settings.roles)} makes {problem.spec.role_count} roles, more than the "
                f"{sample_count} measurements of parts; choose fewer"
            )
        with limit_blas_threads():  # the products are small, so threads are used for restarts and trials
            restarts = create_restarts(problem)
            run_restarts(restarts, progress, partial(build_preview, problem, recording))
            self.restarts = compare_restarts(problem, restarts)
        best = restarts[int(self.restarts["best_restart"])]
        statistics, latents = sort_classes(problem.spec, to_host(best.fit))
        features, data_hash = recording["feature"].values.tolist(), _hash_data(problem.data)
        self._state = _FittedState(
            statistics, standardizers, features, regressors, raw.y.shape[2], data_hash, latents
        )
        self._learn_schema(source)
        self.elbo = np.array(best.elbo_history)
        return self

    def partial_fit(
        self, y: Any, u: Any = None, r: Any = None, *, iterations: int = 1, total_trials: int | None = None
    ) -> Self:
        """Continue fitting the data last fitted, or add new data to the posterior.

        Parameters
        ----------
        y, u, r
            The signal, controls and regressors, as for `fit`.
        iterations : int, default 1
            The number of parameter updates.
        total_trials : int, optional
            Treat ``y`` as a mini-batch from a data set of this size, and scale its statistics to match.

        Returns
        -------
        DMBD
            This model.
        """
        validate_integers(1, iterations=iterations, total_trials=1 if total_trials is None else total_trials)
        if (state := self._state) is None:
            return self.fit(y, u, r)
        with limit_blas_threads():
            _, raw, problem, (statistics, latents), data_hash = self._prepare_data(y, u, r)
            rate, elbo = self.settings.learning_rate, self.elbo.tolist()
            is_same_data = data_hash == state.data_hash
            earlier = None if total_trials else state.earlier_statistics if is_same_data else state.statistics
            trial_count = int(np.count_nonzero(raw.trial_lengths))
            if (scale := (total_trials or trial_count) / trial_count) < 1:
                raise WorkbenchError(
                    f"total_trials={total_trials} is fewer than the {trial_count} trials given"
                )
            for _ in range(iterations):
                for _ in range(self.settings.sweeps):
                    (expected, latents), bound = problem.run_e_step(Fit(statistics, latents), scale=scale)
                expected = expected.add_weighted(1, problem.to_device(earlier), 1) if earlier else expected
                statistics = statistics.add_weighted(1 - rate, expected, rate)
                elbo.append(bound.item())
        statistics, latents = to_host(Fit(statistics, latents))
        if scale > 1:  # the rest of the data set, which further updates on these trials must preserve
            earlier = SufficientStatistics(*((1 - 1 / scale) * statistic for statistic in statistics))
        self._state = state._replace(
            statistics=statistics, data_hash=data_hash, latents=latents, earlier_statistics=earlier
        )
        self.elbo = np.array(elbo)
        return self

    def label(self, y: Any, u: Any = None, r: Any = None) -> xr.Dataset:
        """Infer labels, roles, objects and latents, without changing the model.

        Parameters
        ----------
        y, u, r
            The signal, controls and regressors, as for `fit`.

        Returns
        -------
        xarray.Dataset
            ``label`` and ``object`` (trial, time, channel), their probabilities and the roles', the latents'
            means and variances, ``signal``, and each role's mean, ``predicted``, in the data's units.
        """
        labels, raw = self._infer_labels(y, u, r)
        means = predict_role_means(self.parameters, labels["latent_mean"].values, raw)
        return labels.assign(predicted=(("trial", "time", "role", "feature"), means, labels["signal"].attrs))

    def predict(self, y: Any, u: Any = None, r: Any = None) -> xr.DataArray:
        """Return the denoised signal: the role means, weighted by each part's role probabilities.

        It conditions on all of ``y``, so it is a reconstruction that imputes missing data, not a forecast.

        Parameters
        ----------
        y, u, r
            The signal, controls and regressors, as for `fit`.

        Returns
        -------
        xarray.DataArray
            Shape (trial, time, channel, feature), in the data's units. It is NaN on padding, and where a
            regressor is missing.
        """
        labels, raw = self._infer_labels(y, u, r)
        return labels["signal"].copy(data=predict_parts(self.parameters, labels, raw)).rename("predicted")

    def score(self, y: Any, u: Any = None, r: Any = None) -> float:
        """Return a variational lower bound on the log predictive density, per observed value.

        Parameters
        ----------
        y, u, r
            The signal, controls and regressors, as for `fit`.

        Returns
        -------
        float
            The ELBO of ``y`` without the parameters' KL divergence, in nats per observed value, for the data
            in their own units. Higher is better.
        """
        with limit_blas_threads():
            _, _, problem, fit, _ = self._prepare_data(y, u, r)
            bound = problem.run_e_step(fit)[1] + problem.spec.compute_posterior(fit.statistics).kl_divergence
        return bound.item() / problem.data.observed_count

    def sample(
        self,
        steps: int,
        trials: int = 1,
        parts: int | None = None,
        *,
        u: Any = None,
        r: Any = None,
        seed: int = 0,
    ) -> xr.Dataset:
        """Draw a recording with the posterior mean parameters.

        Parameters
        ----------
        steps, trials : int
            The length of each trial, and the number of trials.
        parts : int, optional
            The number of parts. By default, that of the training data.
        u, r : array, optional
            Controls and regressors, as for `fit`.
        seed : int, default 0
            The random seed.

        Returns
        -------
        xarray.Dataset
            ``signal`` (trial, time, channel, feature) in the data's units, with ``true_label``,
            ``true_role`` and ``true_latent``.
        """
        state = self._fitted_state
        shape = trials, steps, state.part_count if parts is None else parts
        validate_integers(1, trials=trials, steps=steps, parts=shape[2])
        validate_integers(0, seed=seed)
        validate_size((*shape, len(state.features)), "the sample", advice="draw fewer trials, steps or parts")
        self._validate_part_count(shape[2])
        u, r = validate_inputs(u, r, shape, np.full(trials, steps))
        state.standardizers.validate_counts(len(state.features), u.shape[-1], r.shape[-1])
        return sample_recording(self.parameters, u, r, shape[2], np.random.default_rng(seed))

    @property
    def parameters(self) -> xr.Dataset:
        """The posterior means of A, B, b, Q, m0, P0, C, D, d, R, P and p0, in the data's units."""
        state = self._fitted_state
        spec = ModelSpec.from_settings(self.settings, state.standardizers.column_counts)
        parameters = compute_parameters(spec, state.statistics, state.standardizers)
        return parameters.assign_coords(feature=state.features)

    def _serialize(self) -> xr.Dataset:
        state = self._fitted_state
        dataset = pack_statistics(state.statistics, state.standardizers, state.earlier_statistics)
        dataset = dataset.merge(self.parameters).assign(elbo=("iteration", self.elbo, {"units": "nats"}))
        settings = self.settings.to_dict() | {"device": "auto", "regressors": state.regressor_features}
        metadata = json.dumps({"settings": settings, "parts": state.part_count, "seen": state.data_hash})
        return dataset.assign_coords(iteration=np.arange(len(self.elbo))).assign_attrs(model=metadata)

    @classmethod
    def _deserialize(cls, dataset: xr.Dataset) -> Self:
        statistics, standardizers, earlier = unpack_statistics(dataset)
        metadata, features = json.loads(dataset.attrs["model"]), dataset["feature"].values.tolist()
        # Fall back on attrs["settings"] for preprocessing settings absent from attrs["model"].
        model = cls(**json.loads(dataset.attrs.get("settings", "{}")) | metadata["settings"])
        regressors, latents = model.settings.regressors, None
        if "regressors" not in metadata["settings"] and len(regressors) > 1:
            regressors = []  # their order in D was not stored, so they must be passed as `r`
        if "latent_mean" in dataset:
            spec = ModelSpec.from_settings(model.settings, standardizers.column_counts)
            mean, variance = (
                np.nan_to_num(dataset[f"latent_{name}"].values) for name in ("mean", "variance")
            )
            latents, (i, j) = LatentMoments.from_mean(mean, spec), spec.latent_pairs
            latents.products[..., i == j] += variance[..., i[i == j]]
        model._state = _FittedState(
            statistics,
            standardizers,
            features,
            regressors,
            metadata["parts"],
            metadata["seen"],
            latents,
            earlier,
        )
        model.elbo = dataset["elbo"].values
        return model

    @property
    def _fitted_state(self) -> _FittedState:
        if self._state is None:
            raise WorkbenchError("the model is not fitted; call fit first")
        return self._state

    def _validate_part_count(self, part_count: int) -> None:
        if self.settings.transitions == "per_part" and part_count != (
            expected := self._fitted_state.part_count
        ):
            raise WorkbenchError(
                f"transitions=per_part fitted a matrix to each of {expected} parts, not {part_count}"
            )

    def _align(self, data: Any, u: Any = None, r: Any = None) -> tuple[xr.Dataset, RawData]:
        """Return the recording and its arrays, with the model's features and the model's order of parts."""
        state, velocities = self._fitted_state, self.settings.velocities
        recording = match_features(
            to_part_recording(data), state.features, state.regressor_features, velocities
        )
        return match_parts(recording, self.schema, self.settings, u, r)

    def _prepare_data(self, y: Any, u: Any, r: Any) -> _PreparedData:
        """Align and standardise the data. Infer their latents, unless they are the data last fitted."""
        state, (recording, raw) = self._fitted_state, self._align(y, u, r)
        validate_memory(raw.y.shape, raw.r.shape[3], self.structure, self.settings)
        self._validate_part_count(raw.y.shape[2])
        # Under "auto", a few E-steps would not repay the start of a GPU.
        backend = Backend(self.settings.device.replace("auto", "cpu"), "float64")
        problem = InferenceProblem.from_raw(raw, state.standardizers, self.settings, backend)
        cached = state.latents if (data_hash := _hash_data(problem.data)) == state.data_hash else None
        statistics = problem.to_device(state.statistics)
        latents = problem.to_device(cached) if cached else problem.infer_latents(statistics)
        return _PreparedData(recording, raw, problem, Fit(statistics, latents), data_hash)

    def _infer_labels(self, y: Any, u: Any, r: Any) -> tuple[xr.Dataset, RawData]:
        source = to_part_recording(y)
        with limit_blas_threads():
            recording, raw, problem, fit, _ = self._prepare_data(source, u, r)
            labels = build_labels(problem, fit).assign(signal=recording["signal"])
        names, source_names = (data["channel"].values.astype(str).tolist() for data in (recording, source))
        if self.settings.transitions == "shared" and names != source_names:  # restore the caller's order
            order = np.argsort(names)[np.argsort(np.argsort(source_names))]
            return labels.isel(channel=order), raw._replace(
                r=raw.r[:, :, order] if raw.r.shape[2] > 1 else raw.r
            )
        return labels, raw
