"""The network that learns the task, advanced by a step or a day."""

from typing import Any, NamedTuple, Self

import numpy as np

from workbench.bci.draws import DayDraws, DrawGenerator, Initial
from workbench.bci.rule import (
    BIAS,
    COUPLING,
    ROLE,
    SLOPE,
    TRACE_NAMES,
    DayState,
    Network,
    Rule,
    Workspace,
    run_steps,
    short_kernel,
)
from workbench.bci.settings import Settings
from workbench.core import errors
from workbench.core.errors import WorkbenchError
from workbench.core.progress import State
from workbench.core.validation import validate_shape
from workbench.inference.simd import allocate_padded

_NO_TRACES = np.empty((len(TRACE_NAMES), 0, 0))
_PARAMETER_LIMIT = 100.0  # a working network's parameters are of order 1
_STRUCTURAL_SETTINGS = (
    "n_plus", "n_minus", "n_background", "context_dim", "feedback", "episodes_per_day", "steps_per_episode",
    "coupling_scale",
)  # fmt: skip
_DIVERGENCE_CAUSES = [
    ("predictor_eta", "the predictor's error grew, as it does at any rate above 2"),
    ("vectorizer_eta", "the vectorizer's weights A exceeded their limit"),
    ("forward_eta", "the forward weights W exceeded their limit"),
]


class Diverged(errors.Diverged):
    """The error raised when a run's parameters exceed their limits.

    Attributes
    ----------
    day : int
        The day on which it was detected, counted from 1.
    rate : str
        The name of the learning rate to lower.
    """

    day: int
    rate: str

    def _add_context(self, context: str) -> Self:
        """Prefix the message with `context`, and return the error with its attributes intact."""
        self.args = (f"{context}, {self}",)
        return self


class Step(NamedTuple):
    """The outcome of one step. An episode that has ended keeps its last soma and cursor.

    Parameters
    ----------
    active : numpy.ndarray, shape (episode,)
        Whether each episode was active at the start of the step.
    cursor, error : numpy.ndarray, shape (episode,)
        The cursor after control, and the error e before it.
    base_soma, soma, dendrite, innovation : numpy.ndarray, shape (episode, cell)
        The soma before and after control, the dendrite, and the innovation r.
    """

    active: np.ndarray
    cursor: np.ndarray
    error: np.ndarray
    base_soma: np.ndarray
    soma: np.ndarray
    dendrite: np.ndarray
    innovation: np.ndarray


@short_kernel
def _is_bounded(values: np.ndarray, limit: float) -> bool:
    outside_count = 0
    for value in values.ravel():
        outside_count += not abs(value) <= limit
    return outside_count == 0


@short_kernel
def _find_divergence(network: Network, vectorizer_limit: float, forward_limit: float) -> int:
    """Return the index in `_DIVERGENCE_CAUSES` of the most upstream diverged component, or -1."""
    max_coupling = np.abs(network.cell[COUPLING]).max()
    # A stable predictor is never further from the coupling than at the start.
    is_contracting = _is_bounded(network.cell[COUPLING] - network.cell[SLOPE], max_coupling * (1 + 1e-9))
    if not (is_contracting and _is_bounded(network.cell[BIAS], _PARAMETER_LIMIT * max_coupling)):
        return 0
    if not _is_bounded(network.A, vectorizer_limit):
        return 1
    return -1 if _is_bounded(network.W, forward_limit) else 2


def _build_rule(settings: Settings) -> Rule:
    """Return the rule with float fields, so that numba compiles one specialisation."""
    return Rule(
        target=float(settings.target),
        inertia=float(settings.inertia),
        control=float(settings.control_gain * settings.kappa),
        forward_eta=float(settings.plasticity_gain * settings.forward_eta),
        vectorizer_eta=float(settings.learn_vectorizer * settings.vectorizer_eta),
        predictor_eta=float(settings.learn_predictor * settings.predictor_eta),
        velocity_weight=float(settings.velocity_weight),
        uses_velocity=settings.feedback == "error_velocity",
        perturb_every=settings.perturb_every,
    )


class Learner:
    """A network and its training state.

    Its array properties are views, so writing to them changes the network.

    Parameters
    ----------
    settings : Settings, optional
        The base settings. By default, the study's defaults.
    initial : Initial, optional
        Replaces the initial parameters that the seed gives.
    **changes
        Settings by name, which override `settings`.

    Attributes
    ----------
    step_count : int
        The number of steps run.
    day_state : DayState
        The episodes of the current day, or of the one that has just ended.
    """

    def __init__(
        self, settings: Settings | None = None, /, *, initial: Initial | None = None, **changes: Any
    ) -> None:
        self.settings = settings = Settings.from_source(settings, **changes)
        self.step_count = 0
        self._rule, self._generator, self._cell_count = (
            _build_rule(settings),
            DrawGenerator.from_settings(settings),
            settings.cell_count,
        )
        self._cached_draws: DayDraws | None = None
        self._cached_day = -1
        cell_count, episode_count = settings.cell_count, settings.episodes_per_day
        self._network = Network(
            allocate_padded(settings.context_dim, cell_count),
            allocate_padded(2, cell_count),
            allocate_padded(4, cell_count),
        )
        for name, values in zip(Initial._fields, initial or Initial.from_seed(settings), strict=True):
            getattr(self, name)[:] = validate_shape(values, f"the initial {name}", getattr(self, name).shape)
        self.role[:] = np.repeat([1 / settings.n_plus, -1 / settings.n_minus, 0], settings.population_sizes)
        self._limits = (
            float(np.abs(self.A).max() + _PARAMETER_LIMIT / 4 * (1 + settings.velocity_weight)),
            float(np.abs(self.W).max() + _PARAMETER_LIMIT),
        )
        trajectories = np.zeros((2, episode_count, settings.steps_per_episode))
        self.day_state = DayState(
            allocate_padded(episode_count, cell_count),
            trajectories[0],
            trajectories[1],
            np.full(episode_count, -1),
            allocate_padded(10, cell_count),
            np.zeros(6),
        )
        self._workspace = Workspace.allocate(episode_count, settings.context_dim, cell_count)

    @property
    def W(self) -> np.ndarray:
        """The forward weights, of shape (cell, input)."""
        return self._network.W[: self._generator.input_count, : self._cell_count].T

    @property
    def A(self) -> np.ndarray:
        """The vectorizer's weights, of shape (cell, feature)."""
        return self._network.A[: 1 + self._rule.uses_velocity, : self._cell_count].T

    @property
    def P(self) -> np.ndarray:
        """The slope of each cell's predictor."""
        return self._network.cell[SLOPE, : self._cell_count]

    @property
    def P_bias(self) -> np.ndarray:
        """The intercept of each cell's predictor."""
        return self._network.cell[BIAS, : self._cell_count]

    @property
    def coupling(self) -> np.ndarray:
        """The gain from each soma to its dendrite."""
        return self._network.cell[COUPLING, : self._cell_count]

    @property
    def role(self) -> np.ndarray:
        """Each cell's weight in the cursor's position."""
        return self._network.cell[ROLE, : self._cell_count]

    def step(self, context: Any = None, noise: Any = None, perturbations: Any = None) -> Step:
        """Run one step of every active episode. Draws that are omitted come from the seed.

        Parameters
        ----------
        context : array_like, shape (episode, input), optional
            The inputs x.
        noise, perturbations : array_like, shape (episode, cell), optional
            The scaled input noise, and the signs ξ.

        Returns
        -------
        Step
            The activity, cursor and error of each episode.
        """
        t, episode_count, cell_count = (
            self.step_count % self._generator.step_count,
            self._generator.episode_count,
            self._cell_count,
        )
        arguments = {"context": context, "noise": noise, "perturbations": perturbations}
        widths = self._generator.input_count, cell_count, cell_count
        arrays = (
            generated[t, :, :width]
            if values is None
            else validate_shape(values, name, (episode_count, width))
            for (name, values), generated, width in zip(
                arguments.items(), self.get_draws(), widths, strict=True
            )
        )
        draws = DayDraws.from_arrays(*(array[:, None] for array in arrays))
        active = (self.day_state.success_step < 0) | (t == 0)
        traces = np.empty((len(TRACE_NAMES), active.sum(), cell_count))
        self._advance(draws, traces)
        all_traces = np.full((len(TRACE_NAMES), episode_count, cell_count), np.nan)
        all_traces[:, active] = traces
        base_soma, _, dendrite, innovation = all_traces
        innovation[~active] = 0
        cursor, error, soma = (
            self.day_state.cursor[:, t],
            self.day_state.error[:, t],
            self.day_state.soma[:, :cell_count],
        )
        return Step(active, cursor.copy(), error.copy(), base_soma, soma.copy(), dendrite, innovation)

    def run_day(self, draws: DayDraws | None = None, traces: np.ndarray = _NO_TRACES) -> float:
        """Run the rest of the current day, or the whole of the next.

        Parameters
        ----------
        draws : DayDraws, optional
            Replaces the draws that the seed gives.
        traces : numpy.ndarray, shape (4, sample, cell), optional
            Receives the base soma, soma, dendrite and innovation of active episodes, until it is full.

        Returns
        -------
        float
            The fraction of the day's episodes that reached the target.
        """
        draws = draws or self.get_draws()
        if t := self.step_count % self._generator.step_count:
            draws = DayDraws(*(array[t:] for array in draws))
        self._advance(draws, traces)
        return int(np.count_nonzero(self.day_state.success_step >= 0)) / self._generator.episode_count

    def copy(self, **changes: Any) -> Self:
        """Return an independent copy, whose future draws are the same.

        Parameters
        ----------
        **changes
            Settings by name, such as a lesion. They cannot change the network's shape.

        Returns
        -------
        Learner
            At the same step, with the same parameters.
        """
        clone = type(self)(self.settings, **changes)
        for name in _STRUCTURAL_SETTINGS:
            if (value := getattr(clone.settings, name)) != getattr(self.settings, name):
                raise WorkbenchError(
                    f"a copy cannot have {name}={value}: its parameters or shapes depend on it"
                )
        clone.set_state(self.get_state())
        return clone

    def get_state(self) -> State:
        """Return the state for a checkpoint.

        Returns
        -------
        dict
            Arrays by name. They share memory with the learner.
        """
        return {
            "g": self.step_count,
            "limits": self._limits,
            **self._network._asdict(),
            **self.day_state._asdict(),
        }

    def set_state(self, state: State) -> None:
        """Restore a checkpoint.

        Parameters
        ----------
        state : dict
            The result of `get_state`.
        """
        self.step_count, self._limits = (
            int(state["g"]),
            (float(state["limits"][0]), float(state["limits"][1])),
        )
        for name, array in (self._network._asdict() | self.day_state._asdict()).items():
            array[:] = state[name][: len(array)]  # a checkpoint's W and A may have padding rows

    def get_draws(self) -> DayDraws:
        """Return the seed's draws for the day of the next step.

        Returns
        -------
        DayDraws
            Its arrays are overwritten by the next day's.
        """
        day = self.step_count // self._generator.step_count
        if self._cached_draws is None or self._cached_day != day:
            self._cached_draws, self._cached_day = self._generator.draw_day(day, self._cached_draws), day
        return self._cached_draws

    def _advance(self, draws: DayDraws, traces: np.ndarray) -> None:
        day = self.step_count // self._generator.step_count
        run_steps(self._rule, self._network, self.day_state, self._workspace, self.step_count, *draws, traces)
        self.step_count += len(draws.context)
        if (cause_index := _find_divergence(self._network, *self._limits)) >= 0:
            rate, reason = _DIVERGENCE_CAUSES[cause_index]
            value = getattr(self.settings, rate)
            error = Diverged(f"the run diverged on day {day + 1}: {reason}; lower {rate}={value:g}")
            error.day, error.rate = day + 1, rate
            raise error
