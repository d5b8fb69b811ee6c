"""The pair operator's neural network, on standardised tensors."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

import torch
import xarray as xr
from torch import Tensor, nn

from workbench.core.backend import to_numpy
from workbench.core.errors import WorkbenchError, make_choice_error
from workbench.pairs import adaptation, rls
from workbench.pairs.imputation import impute_missing
from workbench.pairs.layers import (
    TEMPORAL_LAYERS,
    ChannelLinear,
    apply_autoregression,
    get_lagged_views,
    sample_uniform_parameter,
    shift_steps,
)
from workbench.pairs.settings import TASKS
from workbench.pairs.tasks import STIMULUS_WINDOW

LINEAR_PATHS = ("own", "left", "right", "drive")


class Prediction(NamedTuple):
    mean: Tensor  # (horizon, window, time, parcel)
    log_variance: Tensor | None = None  # broadcasts against the mean


class _LinearPaths(NamedTuple):
    """The fields of `_States` that the linear paths compute, with the `drive` and `pair` terms."""

    x: Tensor
    linear: Tensor
    terms: list[Tensor]
    drive: Tensor | None
    pair: Tensor | None
    factors: tuple[Tensor, Tensor] | None


class _States(NamedTuple):
    """Tensors end with the axes (window, time, parcel)."""

    x: Tensor  # the imputed signal, or for the stimulus task the drive
    linear: Tensor  # the sum of the linear paths
    terms: list[Tensor]  # what the head gates: those paths, and a forecast's corrections
    z: Tensor
    temporal_state: Tensor  # z through the temporal path
    factors: tuple[Tensor, Tensor] | None  # L and R, for the nearest horizon and lag


def _clip(values: Tensor) -> Tensor:
    """Clip the gates' inputs. Gates multiply the signal, so they would amplify a motion spike."""
    return values.clamp(-3, 3)


def summarize_sources(signal: Tensor, right: Tensor) -> Tensor:
    """Return Σ_lag Σ_j R[lag, j, r] x_j(t − lag), as (window, time, rank)."""
    return torch.stack([shift_steps(signal @ term, lag) for lag, term in enumerate(right.unbind(-3))]).sum(
        dim=0
    )


class PairNetwork(nn.Module):
    """Parcel states that inform each other through factors `left` and `right`, L and R:

        summary_r = Σ_j R[j, r] z_j     context_i = Σ_r L[i, r] summary_r     z_i ← z_i + MLP(context_i)

    The same factors, with an R for each lag and an L for each horizon, make a linear prediction from
    the other parcels. The states pass through a causal temporal path, and then gate that prediction, the
    parcel's own autoregression and the stimulus drive. The cost is linear in parcels.

    For `masked`, `groups` numbers the parcels that are hidden together and `rank_groups` says which group
    each factor predicts: nothing of a group reaches its own prediction. For `stimulus`, the drive
    replaces the signal. `networks` numbers each parcel's network, for gates on L. With `rls_prior`, a
    forecast corrects its linear prediction by recursive least squares.
    A zero in the signal is a missing value. It contributes no error, and with `imputation_lags` it is imputed
    as an input.
    """

    networks: Tensor | None
    whitening: Tensor
    autocorrelation: Tensor | None

    def __init__(
        self,
        parcels: int,
        *,
        task: str = "forecast",
        horizons: Sequence[int] = (1, 2, 4),
        features: int = 0,
        lags: int = 4,
        width: int = 8,
        temporal: str = "ssm",
        use_pair_state: bool = True,
        pair_rank: int = 64,
        pair_top_k: int | None = None,
        networks: Sequence[int] | None = None,
        groups: Sequence[int] | None = None,
        rank_groups: Sequence[int] | None = None,
        hrf_lag_steps: int = 2,
        refine: bool = True,
        use_uncertainty: bool = True,
        use_pair_uncertainty: bool = True,
        rls_prior: Sequence[Sequence[Any]] | None = None,
        imputation_lags: int = 0,
        seed: int = 0,
    ) -> None:
        self.config = {name: v for name, v in locals().items() if name not in ("self", "__class__")}
        super().__init__()
        for kind, name, choices in (("task", task, TASKS), ("temporal path", temporal, TEMPORAL_LAYERS)):
            if name not in choices:
                raise make_choice_error(kind, name, choices)
        if (task == "masked" and groups is None) or (task == "stimulus" and not features):
            raise WorkbenchError(f"task={task} needs {'groups' if task == 'masked' else 'features'}=")
        rng = torch.Generator().manual_seed(seed)
        self.task, self.features, self.paired, self.top_k = task, features, use_pair_state, pair_top_k
        self.lags, outputs = 1 if task == "stimulus" else lags, len(horizons) if task == "forecast" else 1
        self.horizons = tuple(horizons)
        self.is_forecast, self.uses_self_lags = task == "forecast", task != "masked"

        if self.uses_self_lags:
            self.own = nn.Parameter(torch.full((outputs, self.lags, parcels), float(task == "stimulus")))
        if features:
            columns = STIMULUS_WINDOW * features
            self.drive = sample_uniform_parameter(rng, 0.1 * columns**-0.5, columns, outputs * parcels)
            self.response = nn.Parameter(-0.5 * (torch.arange(STIMULUS_WINDOW) - float(hrf_lag_steps)) ** 2)
        self.encode = ChannelLinear(
            self.lags + self.is_forecast * (2 + use_pair_state) + bool(features), width, rng
        )
        self.identity = nn.Parameter(torch.zeros(width, 1, 1, parcels))
        if use_pair_state:
            self.left = sample_uniform_parameter(rng, pair_rank**-0.5, outputs, parcels, pair_rank)
            self.right = sample_uniform_parameter(rng, 0.3 * parcels**-0.5, self.lags, parcels, pair_rank)
            self.absorb, self.message = (
                ChannelLinear(width + outputs, width, rng),
                ChannelLinear(width, width, rng),
            )
        self.rls_prior = rls.RlsPrior(*rls_prior) if rls_prior else None
        if self.rls_prior:
            self.register_buffer("whitening", torch.zeros(parcels, min(parcels, rls.WHITENING_RANK)))
        self.register_buffer(
            "autocorrelation", torch.zeros(imputation_lags, parcels) if imputation_lags else None
        )
        group_mask = None
        if groups is not None:
            self.group_count = max(groups) + 1
            factor_groups = torch.arange(pair_rank) % self.group_count if rank_groups is None else rank_groups
            group_mask = torch.as_tensor(groups)[:, None] == torch.as_tensor(factor_groups)
        for name, labels in {"groups": groups, "group_mask": group_mask, "networks": networks}.items():
            self.register_buffer(name, None if labels is None else torch.as_tensor(labels), persistent=False)
        gated = networks is not None and use_pair_state
        self.gates = nn.Parameter(torch.ones(max(networks or [0]) + 1, pair_rank)) if gated else None

        self.temporal = TEMPORAL_LAYERS[temporal](width, rng)
        self.join = ChannelLinear(2 * width, width, rng)
        self.refine = ChannelLinear(width, width, rng) if refine else None
        forecast_terms = 2 + use_pair_state + bool(features)  # x, the corrections and the drive
        self.terms = 1 + self.uses_self_lags + use_pair_state + self.is_forecast * forecast_terms
        self.terms += bool(self.rls_prior)
        self.head = ChannelLinear(width, self.terms * outputs, rng, gain=0)
        self.log_variance = nn.Parameter(torch.zeros(outputs, parcels))
        self.variance_head = ChannelLinear(width, outputs, rng, gain=0) if use_uncertainty else None
        uncertain_pairs = use_pair_state and use_pair_uncertainty
        self.pair_noise = nn.Parameter(torch.tensor(-3.0)) if uncertain_pairs else None

    @torch.no_grad()
    def reset_gates(self) -> None:
        """Make the mean that of the linear paths again. The variance keeps what it has learned."""
        for parameter in self.head.parameters():
            parameter.zero_()

    def compute_factors(self, shift: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Return the effective L (horizon, parcel, rank) and R (lag, parcel, rank). `shift` is added to R."""
        left: Tensor = self.left if self.gates is None else self.left * self.gates[self.networks]
        right: Tensor = self.right if shift is None else self.right + shift
        if isinstance(self.group_mask, Tensor):
            left, right = left * self.group_mask, right * ~self.group_mask
        if self.top_k and self.top_k < right.shape[-2]:
            size = right.detach().square().sum(dim=-3, keepdim=True)
            right = right * torch.zeros_like(size).scatter(-2, size.topk(self.top_k, dim=-2).indices, 1)
        return left, right

    def project(self, stimulus: Tensor, shift: Tensor | None = None) -> Tensor:
        """Return the recent stimulus projected onto the parcels, (horizon, window, time, parcel)."""
        history = torch.cat(get_lagged_views(stimulus, STIMULUS_WINDOW), dim=2)
        drive = history @ (self.drive if shift is None else self.drive + shift)
        return drive.unflatten(2, (len(self.log_variance), -1)).permute(2, 0, 1, 3)

    def _filter_drive(self, drive: Tensor) -> Tensor:
        """Return the drive through a learned causal filter, which starts with its peak at `hrf_lag_steps`."""
        padded = nn.functional.pad(drive, (0, 0, STIMULUS_WINDOW - 1, 0))
        kernel = self.response.softmax(0).flip(0)[None, None, :, None]
        return nn.functional.conv2d(padded[:, None], kernel)[:, 0]

    def forward(
        self, signal: Tensor, stimulus: Tensor | None = None, shifts: Mapping[str, Tensor] | None = None
    ) -> Prediction:
        """Return the causal predictions at each step of `signal`, (window, time, parcel).

        `stimulus` is (window, time, feature). `shifts` are added, window by window, to `right` and `drive`.
        """
        states = self._compute_states(signal, stimulus, shifts or {})
        mean, hidden = self._apply_gates(states, slice(None))
        return Prediction(mean, self._compute_log_variance(signal, states, hidden, mean.detach()))

    def predict_mean(
        self,
        signal: Tensor,
        stimulus: Tensor | None = None,
        shifts: Mapping[str, Tensor] | None = None,
        first_step: int = 0,
    ) -> Tensor:
        """Return `forward`'s mean from `first_step` on, without computing its variance."""
        return self._apply_gates(
            self._compute_states(signal, stimulus, shifts or {}), slice(first_step, None)
        )[0]

    def predict_linear(self, signal: Tensor, stimulus: Tensor | None, shifts: Mapping[str, Tensor]) -> Tensor:
        """Return the sum of the fixed linear paths, with no correction within the run."""
        return self._compute_linear_paths(signal, stimulus, shifts, ()).linear

    @torch.no_grad()
    def predict_fed_back(self, signal: Tensor, stimulus: Tensor | None = None) -> Tensor:
        """Return the next step of a rollout, (window, parcel), from the linear paths and RLS alone.

        The gates are trained on observed steps. Forecasts have less variance, and the gates amplify them.
        """
        paths = self._compute_linear_paths(signal, stimulus, {}, self.horizons[:1])
        correction = paths.terms[-1][0, :, -1] if self.rls_prior else 0
        return paths.linear[0, :, -1] - (1 - rls.FED_BACK_GAIN) * correction

    def _compute_linear_paths(
        self,
        signal: Tensor,
        stimulus: Tensor | None,
        shifts: Mapping[str, Tensor],
        corrected_horizons: Sequence[int],
    ) -> _LinearPaths:
        terms, drive, pair, factors = [], None, None, None
        if self.features:
            if stimulus is None:
                raise WorkbenchError(f"this model needs a stimulus of {self.features} features")
            drive = self.project(stimulus, shifts.get("drive"))
            if self.is_forecast:
                terms.append(drive)
        if drive is not None and self.task == "stimulus":
            x = drive[0]
        else:
            x = signal if self.autocorrelation is None else impute_missing(signal, self.autocorrelation)
        if self.uses_self_lags:
            terms.append(apply_autoregression(self.own, x))
        if self.paired:
            left, right = self.compute_factors(shifts.get("right"))
            terms.append(
                pair := (summarize_sources(x, right).flatten(0, 1) @ left.mT).unflatten(1, x.shape[:2])
            )
            factors = left[0], right[..., 0, :, :]
        linear = sum(terms[1:], terms[0]) if terms else torch.zeros_like(x)[None]
        if self.rls_prior:
            errors = adaptation.compute_observed_errors(signal, linear[:1], (1,))[0]
            regressors = rls.build_regressors(x, errors, self.whitening)
            terms.append(
                rls.compute_rls_correction(signal, regressors, linear, corrected_horizons, self.rls_prior)
            )
            linear = linear + terms[-1]
        return _LinearPaths(x, linear, terms, drive, pair, factors)

    def _compute_states(
        self, signal: Tensor, stimulus: Tensor | None, shifts: Mapping[str, Tensor]
    ) -> _States:
        """Compute every quantity that depends on earlier steps."""
        x, linear, terms, drive, pair, factors = self._compute_linear_paths(
            signal, stimulus, shifts, self.horizons
        )
        clipped, extra_inputs = _clip(x), [] if drive is None else [self._filter_drive(drive[0])]
        if self.is_forecast:
            errors = _clip(adaptation.compute_observed_errors(signal, linear, self.horizons))
            corrections = [
                adaptation.compute_autoregressive_correction(clipped, errors, self.horizons, self.lags)
            ]
            if self.paired:
                corrections.append(adaptation.compute_cross_parcel_correction(x, errors, self.horizons))
            # The state encodes the error magnitude, and each correction's agreement in sign with the error.
            extra_inputs += [
                errors[0].abs(),
                *((4 * errors[0] * shift_steps(term[0], 1)).tanh() for term in corrections),
            ]
            terms += [*corrections, x]

        z = self.encode(torch.stack([*get_lagged_views(clipped, self.lags), *extra_inputs]))
        if factors and pair is not None:
            context = z @ factors[1] @ factors[0].T
            message = self.message(self.absorb(context, _clip(pair), rectify=True))
            z = z + message if self.uses_self_lags else message
        elif not self.uses_self_lags:
            z = torch.zeros_like(z)
        return _States(x, linear, terms, z, self.temporal(z), factors)

    def _apply_gates(self, states: _States, steps: slice) -> tuple[Tensor, Tensor]:
        """Return the mean at `steps`, and the hidden layer that gates its terms."""
        index = ..., steps, slice(None)
        hidden = (self.join(states.z[index], states.temporal_state[index]) + self.identity).relu_()
        if self.refine is not None:
            hidden = hidden + self.refine(hidden, rectify=True)
        offset, *gains = self.head(hidden).chunk(self.terms)
        mean = states.linear[index] + offset
        for gain, term in zip(gains, states.terms, strict=True):
            mean = torch.addcmul(mean, gain, term[index])
        return mean, hidden

    def _compute_log_variance(self, signal: Tensor, states: _States, hidden: Tensor, mean: Tensor) -> Tensor:
        """Return each parcel's log variance, adjusted for the run's errors, the state and the pairs."""
        x, factors, log_variance = states.x, states.factors, self.log_variance[:, None, None].float()
        if self.variance_head is not None:
            base_variance = log_variance.detach().exp()
            if self.is_forecast:
                squares = (
                    adaptation.compute_observed_errors(signal, mean, self.horizons).square() / base_variance
                )
                log_variance = log_variance + adaptation.compute_running_variance(squares, signal != 0).log()
            elif factors and isinstance(self.groups, Tensor):
                level = adaptation.compute_visible_variance(
                    signal, *factors, self.groups, self.group_count, base_variance[0]
                )
                log_variance = log_variance + level.log()
            log_variance = log_variance + self.variance_head(hidden)
        if factors and self.pair_noise is not None:
            # Each pair's weight is uncertain in proportion to its factors: var = κ Σ_r L[i, r]² R[j, r]².
            pair_variance = x.square() @ factors[1].square() @ factors[0].square().T
            log_variance = log_variance + torch.log1p(self.pair_noise.exp() * pair_variance)
        return log_variance

    def to_variables(self) -> dict[str, tuple]:
        """Return the configuration and parameters, as variables of a result."""
        prefix, variables = f"{self.task}_model", {}
        for name, tensor in self.state_dict().items():
            axes = [f"{prefix}_{name}_{axis}" for axis in range(tensor.ndim)]
            variables[f"{prefix}_{name}"] = axes, to_numpy(tensor)
        return variables | {prefix: ((), json.dumps(self.config))}

    @classmethod
    def from_variables(cls, dataset: xr.Dataset, task: str) -> Self:
        """Rebuild the network of `task` from the output of `to_variables`."""
        prefix = f"{task}_model"
        network = cls(**json.loads(dataset[prefix].item()))
        network.load_state_dict(
            {name: torch.tensor(dataset[f"{prefix}_{name}"].values) for name in network.state_dict()}
        )
        return network.eval()
