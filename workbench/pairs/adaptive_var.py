"""The `adaptive_var` baseline, and the tuning of RLS corrections on the validation set."""

from typing import Any

from torch import Tensor

from workbench.pairs import rls
from workbench.pairs.adaptation import compute_observed_errors
from workbench.pairs.scoring import Predictor, make_linear_predictor
from workbench.pairs.tasks import Task

_MAX_TUNING_SPANS = 6


def tune_correction(
    task: Task, candidates: list[Tensor], whitening: Tensor | None = None
) -> tuple[int, rls.RlsPrior]:
    """Return the index of the best of the `candidates`, linear weights, and its RLS prior.

    With `whitening`, the regressors are those of the operator, whose weights are the only candidate.
    """
    spans = [span for span in task.dataset.split.spans["validation"] if task.has_usable_steps(span)]
    batch = task.build_batch(spans[:: -(-len(spans) // _MAX_TUNING_SPANS)])
    forecasts = [make_linear_predictor(task, w).predict(batch.signal, batch.stimulus)[0] for w in candidates]
    regressors = task.impute_inputs(batch.signal)
    if whitening is not None:
        errors = compute_observed_errors(batch.signal, forecasts[0][:1], (1,))[0]
        regressors = rls.build_regressors(regressors, errors, whitening)
    return rls.select_prior(batch, regressors, forecasts, task.horizons, task.lags)


def fit_adaptive_var(task: Task, candidates: dict[str, Tensor]) -> tuple[Predictor, dict[str, Any]]:
    """Return the best of the `candidates`, ridge VARs, under an RLS correction, and its tuning."""
    index, prior = tune_correction(task, list(candidates.values()))
    name = list(candidates)[index]
    fixed_model = make_linear_predictor(task, candidates[name])

    def compute_forecast(
        signal: Tensor, stimulus: Tensor, horizons: tuple[int, ...], gain: float = 1
    ) -> Tensor:
        forecast = fixed_model.predict(signal, stimulus)[0][: len(horizons)]
        regressors = task.impute_inputs(signal)
        return forecast + gain * rls.compute_rls_correction(signal, regressors, forecast, horizons, prior)

    predictor = Predictor(
        lambda signal, stimulus: (compute_forecast(signal, stimulus, task.horizons), None),
        lambda signal, stimulus: compute_forecast(signal, stimulus, (1,))[0, :, -1],
        lambda signal, stimulus: compute_forecast(signal, stimulus, (1,), rls.FED_BACK_GAIN)[0, :, -1],
    )
    return predictor, {"initial_weights": name, **prior._asdict()}
