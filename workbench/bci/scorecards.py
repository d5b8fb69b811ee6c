"""The scorecard: each signature with its confidence interval, beside shuffled and lesioned controls."""

import itertools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import xarray as xr

from workbench.bci.labels import SIGNATURES
from workbench.bci.model import Diverged, Learner
from workbench.bci.rule import TRACE_NAMES
from workbench.bci.settings import DEFAULT_SEED_COUNT, POPULATIONS, Settings
from workbench.bci.signatures import (
    Session,
    SessionStatistics,
    compute_cell_contrast,
    compute_error_change,
    compute_signatures,
)
from workbench.bci.simulation import build_sample_variables, get_trace_rows
from workbench.bci.summary import DailySummary, average_by_population
from workbench.bci.traces import MAX_CELLS, Traces
from workbench.core.errors import WorkbenchError
from workbench.core.progress import SILENT, Progress
from workbench.core.threads import limit_blas_threads, map_in_threads
from workbench.evaluation.intervals import Interval, compute_jackknife_interval, compute_t_interval

_JACKKNIFE_BLOCK_COUNT = 10
_MATCH_FRACTION = 0.9  # a control that retains this fraction of an effect matches it, whatever the interval
_Scores = Mapping[str, Mapping[str, float]]  # by condition, then signature


def _tabulate_scores(scores: _Scores) -> np.ndarray:
    return np.array([[row.get(name, np.nan) for row in scores.values()] for name in SIGNATURES])


def _compute_interval(values: np.ndarray, full_estimate: float | None) -> Interval:
    """Return a t interval over seeds, or a jackknife interval if the `full_estimate` is given."""
    return (
        compute_t_interval(values)
        if full_estimate is None
        else compute_jackknife_interval(values, full_estimate)
    )


def _describe_verdict(
    name: str, conditions: list[str], values: np.ndarray, full_estimates: np.ndarray | None
) -> str:
    """Compare the intact condition with the controls. `values` is (condition, replicate), intact first."""
    chance = SIGNATURES[name].chance
    estimate, low, high = _compute_interval(values[0], None if full_estimates is None else full_estimates[0])
    if np.isnan(low):
        return "Cannot be measured here."
    sign = -1 if SIGNATURES[name].two_sided and estimate < chance else 1
    if min(sign * (low - chance), sign * (high - chance)) <= 0:
        return "No effect shown."
    beaten, unclear, matched = list[str](), list[str](), list[str]()
    for index, condition in enumerate(conditions[1:], 1):
        difference, *limits = _compute_interval(
            values[0] - values[index],
            None if full_estimates is None else full_estimates[0] - full_estimates[index],
        )
        is_matched = difference / (estimate - chance) <= 1 - _MATCH_FRACTION
        if np.isnan(limits[0]):  # too few replicates to beat it, but a single match makes the verdict unclear
            unclear += [condition] * bool(is_matched)
        elif is_matched:
            matched.append(condition)
        else:
            (beaten if min(sign * limit for limit in limits) > 0 else unclear).append(condition)
    if matched:
        return f"The control does as well: {', '.join(matched)}."
    if unclear:
        return f"The control may do as well: {', '.join(unclear)}."
    if not beaten:
        return "Above chance, with no control."
    return "Beats its controls." if len(beaten) > 1 else "Beats its control."


def _build_scorecard(
    replicates: list[_Scores], replicate_description: str, full_scores: _Scores | None = None
) -> xr.Dataset:
    conditions, values = (
        list(replicates[0]),
        np.stack([_tabulate_scores(scores) for scores in replicates], axis=2),
    )
    full_table = None if full_scores is None else _tabulate_scores(full_scores)
    intervals = np.empty((3, *values.shape[:2]))
    for index in np.ndindex(values.shape[:2]):
        intervals[:, *index] = _compute_interval(
            values[index], None if full_table is None else full_table.item(index)
        )
    dims = "signature", "condition"
    verdicts = [
        _describe_verdict(name, conditions, values[row], None if full_table is None else full_table[row])
        for row, name in enumerate(SIGNATURES)
    ]
    variables = {
        "effect": (dims, intervals[0], {"interval": f"95% intervals over {replicate_description}"}),
        "effect_low": (dims, intervals[1]),
        "effect_high": (dims, intervals[2]),
        "effect_replicates": ((*dims, "replicate"), values),
        "verdict": ("signature", verdicts),
    }
    titles = [signature.title for signature in SIGNATURES.values()]
    coords = {
        "signature": list(SIGNATURES),
        "signature_title": ("signature", titles),
        "condition": conditions,
    }
    return xr.Dataset(variables, coords)


def _score_seed(settings: Settings, report_day: Callable[[], None]) -> tuple[_Scores, DailySummary]:
    """Return the scores of each condition, and the summary of the intact run."""
    learners = {
        "intact": Learner(settings),
        "vectorizer off": Learner(settings, learn_vectorizer=False),
        "plasticity off": Learner(settings, plasticity_gain=0),
    }
    statistics: dict[str, list[SessionStatistics]] = {
        name: [] for name in ("intact", "shuffled", "vectorizer off")
    }
    traces = np.empty(
        (len(TRACE_NAMES), settings.episodes_per_day * settings.steps_per_episode, settings.cell_count)
    )
    rng, success_rates = np.random.default_rng(settings.seed), {}
    summary = DailySummary(settings)
    for day in range(settings.days):
        draws = learners["intact"].get_draws()
        for name, learner in learners.items():
            try:
                success_rates[name] = learner.run_day(draws, traces if name in statistics else traces[:, :0])
            except Diverged as error:
                raise error._add_context(f"with seed {settings.seed} ({name})") from None
            if name in statistics:
                day_state = learner.day_state
                rows = get_trace_rows(day_state.error)[np.isfinite(day_state.error)]
                session = Session.from_traces(
                    traces[1], traces[2], day_state.error, day_state.success_step >= 0, rows
                )
                statistics[name].append(SessionStatistics.from_session(session))
                if name == "intact":
                    statistics["shuffled"].append(
                        SessionStatistics.from_session(session.shift_residuals(rng))
                    )
        summary.record_day(day, learners["intact"])
        report_day()
    population = np.repeat(np.arange(3), settings.population_sizes)
    scores = {
        name: compute_signatures(daily_statistics, population)
        for name, daily_statistics in statistics.items()
    }
    for name, rate in success_rates.items():
        scores.setdefault(name, {})["learning"] = rate
    return scores, summary


def scorecard(
    settings: Settings | None = None,
    /,
    *,
    seeds: int = DEFAULT_SEED_COUNT,
    progress: Progress = SILENT,
    **changes: Any,
) -> xr.Dataset:
    """Test each signature against shuffled and lesioned controls on the same draws.

    Parameters
    ----------
    settings : Settings, optional
        The base settings. By default, the study's defaults.
    seeds : int, default 10
        The number of consecutive seeds, at least 2.
    progress : Progress, optional
        Receives an update after each day.
    **changes
        Settings by name, which override `settings`.

    Returns
    -------
    xarray.Dataset
        ``effect``, ``effect_low`` and ``effect_high`` (signature, condition), with 95% t intervals over
        seeds; ``effect_replicates``; and a ``verdict`` for each signature.
    """
    return score_seeds(Settings.from_source(settings, **changes), seeds, progress)[0]


def score_seeds(settings: Settings, seeds: int, progress: Progress) -> tuple[xr.Dataset, list[DailySummary]]:
    """Return the scorecard, and the summary of each seed's intact run."""
    completed_days = itertools.count(1)
    if settings.cell_count > MAX_CELLS:
        raise WorkbenchError(
            f"the scorecard takes up to {MAX_CELLS:,} cells, not {settings.cell_count:,}; "
            f"lower n_background={settings.n_background} or another population"
        )

    def report_day() -> None:
        progress("Scorecard", next(completed_days), seeds * settings.days)

    # The seeds already fill the cores, and nested BLAS threads are several times slower.
    with limit_blas_threads():
        outputs = map_in_threads(lambda run: _score_seed(run, report_day), settings.make_replicates(seeds))
    dataset = _build_scorecard([scores for scores, _ in outputs], f"{seeds} seeds")
    dataset["effect"].attrs["lesions"] = ", ".join(settings.lesions)
    return dataset, [summary for _, summary in outputs]


def analyse_traces(traces: Traces, seed: int = 0, progress: Progress = SILENT) -> xr.Dataset:
    """Return the scorecard of one animal, with jackknife intervals over tenths of each day."""
    rng, days = np.random.default_rng(seed), traces.group_trials_by_day()
    replicates: list[dict[str, list[SessionStatistics]]] = [
        {"intact": [], "shuffled": []} for _ in range(_JACKKNIFE_BLOCK_COUNT + 1)
    ]
    for day, session in enumerate(traces.iterate_sessions()):
        block = (session.position * _JACKKNIFE_BLOCK_COUNT).astype(int)
        for name, variant in (("intact", session), ("shuffled", session.shift_residuals(rng))):
            for omitted_block, statistics in enumerate(replicates):  # the last replicate omits no block
                statistics[name].append(
                    SessionStatistics.from_session(variant.select_samples(block != omitted_block))
                )
        progress("Scorecard", day + 1, len(days))
    contrast = compute_cell_contrast(replicates[-1]["intact"])
    if np.isnan(contrast).all():
        raise WorkbenchError(
            "no cell has a residual both while the error falls and while it rises; check that the error "
            "changes within trials, and that the dendrites are not copies of the somas"
        )
    scores: list[_Scores] = [
        {name: compute_signatures(by_day, traces.population) for name, by_day in statistics.items()}
        for statistics in replicates
    ]
    last_error = traces.error[days[-1]]
    variables = build_sample_variables(
        *traces.get_active_samples(days[-1]), compute_error_change(last_error)[np.isfinite(last_error)]
    ) | {
        "cell_contrast": ("cell", contrast, {"units": "z"}),
        "error_contrast": ("population", average_by_population(contrast, traces.population), {"units": "z"}),
    }
    coords = {
        "cell": traces.names,
        "population": list(POPULATIONS),
        "cell_population": ("cell", np.take(POPULATIONS, traces.population)),
    }
    dataset = _build_scorecard(scores[:-1], "tenths of each day (jackknife)", scores[-1]).drop_sel(
        signature="learning"
    )
    return dataset.assign(variables).assign_coords(coords).assign_attrs(days=len(days))


def score_traces(
    soma: Any,
    dendrite: Any,
    error: Any,
    *,
    population: Any = None,
    day: Any = None,
    success: Any = None,
    seed: int = 0,
) -> xr.Dataset:
    """Test the signatures in recorded traces against a circularly shifted control.

    Parameters
    ----------
    soma, dendrite : array_like, shape (trial, time, cell) or (time, cell)
        The activity, in any units. NaN marks missing data.
    error : array_like, shape (trial, time) or (time,)
        The cursor's distance to the target; NaN outside trials.
    population : array_like of str, shape (cell,), optional
        ``P+``, ``P-`` or ``P0`` for each cell. By default, ``P0``.
    day : array_like, shape (trial,), optional
        The day of each trial. By default, all are on one day.
    success : array_like, shape (trial,), optional
        1, 0 or NaN for each trial.
    seed : int, default 0
        The seed of the shuffled control.

    Returns
    -------
    xarray.Dataset
        The variables of `scorecard`, with jackknife intervals, and the error contrasts.
    """
    return analyse_traces(Traces.from_arrays(soma, dendrite, error, population, day, success), seed)
