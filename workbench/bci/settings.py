"""The settings of the BCI study."""

import json
import math
from typing import Any, ClassVar, Self

import param

from workbench.core.errors import WorkbenchError
from workbench.core.settings import StudySettings

POPULATIONS = ("P+", "P-", "P0")
DEFAULT_SEED_COUNT = 10
MAX_FULL_RESOLUTION_DAYS = 100  # a longer run stores fewer trajectories per day, which bounds its size
_MAX_CURSOR = 2  # the cursor's position with every P+ cell at 1 and every P- cell at -1
_MAX_VALUES = 100_000_000
_SEED_BOUNDS = {"bounds": (0, 2**32 - 1)}


def _make_count_parameter(default: int, slider_max: int, label: str, doc: str) -> param.Integer:
    return param.Integer(default, bounds=(1, 100_000), softbounds=(1, slider_max), label=label, doc=doc)


def _make_gain_parameter(
    default: float, slider_max: float, step: float, doc: str, label: str | None = None
) -> param.Number:
    return param.Number(default, bounds=(0, 1e6), softbounds=(0, slider_max), step=step, label=label, doc=doc)


class Settings(StudySettings):
    """The settings of a simulation. ``workbench run bci --help`` lists them.

    Parameters
    ----------
    **values
        Settings by name. They override the values of ``preset``.
    """

    memory_setting = "n_background"
    primary_settings = (
        "preset", "forward_eta", "vectorizer_eta", "predictor_eta", "kappa", "process_noise", "perturb_every",
        "learn_vectorizer", "learn_predictor",
    )  # fmt: skip
    presets: ClassVar[dict[str, dict[str, Any]]] = {
        "default": {},
        "original": {"forward_eta": 0.01},
        "improvement": {
            "feedback": "error_velocity",
            "velocity_weight": 10.0,
            "vectorizer_eta": 0.1,
            "forward_eta": 0.02,
        },
    }

    preset = param.Selector(
        objects=list(presets),
        doc="The other settings' base values: original is the source model's slower rate, and improvement "
        "is this project's extension, which also teaches by how fast the error falls.",
    )
    forward_eta = _make_gain_parameter(
        0.03, 0.1, 0.001, "The learning rate of the forward weights W.", "Forward learning rate"
    )
    vectorizer_eta = _make_gain_parameter(
        0.03,
        0.3,
        0.002,
        "The learning rate of A, which turns error into instructions.",
        "Vectorizer learning rate",
    )
    predictor_eta = _make_gain_parameter(
        0.2, 1, 0.01, "The learning rate of the soma's prediction of its dendrite.", "Predictor learning rate"
    )
    kappa = _make_gain_parameter(
        0.0,
        3,
        0.05,
        "Online control: how strongly the innovation moves the soma at once.",
        "Control strength, kappa",
    )
    process_noise = _make_gain_parameter(
        0.12, 0.5, 0.005, "The standard deviation of the noise in each cell's input."
    )
    perturb_every = param.Integer(
        4,
        bounds=(1, 10**9),
        softbounds=(1, 28),
        label="Steps between probes",
        doc="The steps from one probe of the loss to the next.",
    )
    n_plus = _make_count_parameter(5, 20, "P+ cells", "The cells that push the cursor towards the target.")
    n_minus = _make_count_parameter(5, 20, "P− cells", "The cells that push it away.")
    n_background = _make_count_parameter(30, 200, "Background cells", "The cells that do not move it (P0).")
    learn_vectorizer = param.Boolean(True, doc="Off is a lesion: A keeps its random start.")
    learn_predictor = param.Boolean(
        True, doc="Off is a lesion: the soma-driven signal stays in the innovation."
    )
    plasticity_gain = _make_gain_parameter(1.0, 2, 0.05, "Scales the change in W. 0 is a lesion.")
    control_gain = _make_gain_parameter(
        1.0, 2, 0.05, "Scales online control. 0 is a lesion, which matters if kappa > 0."
    )
    feedback = param.Selector(
        objects=["error", "error_velocity"],
        doc="What dendrites receive: the error, or also how fast it falls.",
    )
    velocity_weight = _make_gain_parameter(
        0.0, 20, 0.5, "This project's extension: the weight of a fall in error in what probes teach."
    )
    days = param.Integer(14, bounds=(2, 100_000), softbounds=(2, 60), doc="The days of training.")
    episodes_per_day = param.Integer(64, bounds=(2, 1_000_000), doc="The episodes, which run in lockstep.")
    steps_per_episode = param.Integer(28, bounds=(2, 1_000_000), doc="The steps before an episode is a miss.")
    target = param.Number(
        0.8,
        softbounds=(0.05, 1.95),
        step=0.05,
        doc="The cursor position that ends an episode: above 0 and below 2.",
    )
    inertia = param.Number(
        0.65, bounds=(-1e6, 1e6), softbounds=(0, 1), doc="How much of a cell's activity feeds its next step."
    )
    context_dim = param.Integer(16, bounds=(2, 10_000), doc="The inputs to each cell, the constant included.")
    context_ar = param.Number(
        0.8, bounds=(0, 1), inclusive_bounds=(True, False), doc="The context's correlation from step to step."
    )
    coupling_scale = _make_gain_parameter(
        1.0, 3, 0.05, "How strongly a soma's activity shows in its dendrite."
    )
    perturb_sigma = param.Number(
        0.03,
        bounds=(0, None),
        inclusive_bounds=(False, True),
        doc="The size of a probe. The loss is quadratic, so the estimate is e (role·ξ) ξ whatever this is.",
    )
    task_seed = param.Integer(
        None, doc="The seed of context, noise and probes; by default, seed.", **_SEED_BOUNDS
    )
    model_seed = param.Integer(None, doc="The seed of the initial values; by default, seed.", **_SEED_BOUNDS)
    seeds = param.Integer(
        1, bounds=(1, 1000), doc="With 2 or more, add bands and the signature scorecard over this many seeds."
    )
    record = param.Boolean(False, doc="Store every cell's activity at every step, and each day's parameters.")

    @classmethod
    def from_source(cls, source: Any = None, /, **changes: Any) -> Self:
        """Return the settings of `source`, with `changes` applied.

        Parameters
        ----------
        source : Settings or xarray.Dataset, optional
            Settings, or a result. By default, the study's defaults.
        **changes
            Settings by name. A new ``preset`` resets every setting that a preset defines.

        Returns
        -------
        Settings
            `source` itself if it is a `Settings` and there are no changes.
        """
        if source is None:
            return cls(**changes)
        if isinstance(source, cls) and not changes:
            return source
        values = source.to_dict() if isinstance(source, cls) else json.loads(source.attrs["settings"])
        if "preset" in changes:
            preset_names = {name for preset in cls.presets.values() for name in preset}
            values = {name: value for name, value in values.items() if name not in preset_names}
        return cls(**(values | changes))

    def make_replicates(self, count: int) -> list[Self]:
        """Return copies of these settings with consecutive seeds.

        Parameters
        ----------
        count : int
            The number of copies, at least 2.

        Returns
        -------
        list of Settings
            The first has the current seeds.
        """
        if count < 2:
            raise WorkbenchError(f"seeds={count} gives no interval; choose 2 or more")
        seeds = {
            name: seed
            for name in ("seed", "task_seed", "model_seed")
            if (seed := getattr(self, name)) is not None
        }
        return [
            self.replace(**{name: (seed + offset) % 2**32 for name, seed in seeds.items()})
            for offset in range(count)
        ]

    @property
    def population_sizes(self) -> tuple[int, int, int]:
        """The cell counts of P+, P- and P0."""
        return self.n_plus, self.n_minus, self.n_background

    @property
    def cell_count(self) -> int:
        """The total number of cells."""
        return sum(self.population_sizes)

    @property
    def lesions(self) -> list[str]:
        """The settings that scale or disable a part of the rule, each as ``name=value``."""
        names = ("control_gain", "plasticity_gain", "learn_vectorizer", "learn_predictor")
        rates = ("forward_eta", "vectorizer_eta", "predictor_eta")
        changed = [name for name in names if getattr(self, name) != 1]
        changed += [name for name in rates if not getattr(self, name)]
        return [f"{name}={getattr(self, name)}" for name in changed]

    @property
    def effective_seeds(self) -> tuple[int, int]:
        """The seeds of the draws and of the initial values."""
        task_seed, model_seed = (self.seed if s is None else s for s in (self.task_seed, self.model_seed))
        return task_seed, model_seed

    @property
    def features(self) -> list[str]:
        """The names of the feedback features, which are the columns of A."""
        return self.feedback.split("_")

    def validate(self) -> None:
        """Raise `WorkbenchError` for an unreachable target, unused velocity weight or oversized array."""
        if not 0 < self.target < _MAX_CURSOR:
            raise WorkbenchError(
                f"target={self.target:g} must be above 0, where the cursor starts, "
                f"and below {_MAX_CURSOR}, its upper bound"
            )
        if self.velocity_weight and self.feedback == "error":
            raise WorkbenchError(
                f"velocity_weight={self.velocity_weight:g} needs feedback=error_velocity; choose that, or 0"
            )
        day_shape = {"episodes_per_day": self.episodes_per_day, "steps_per_episode": self.steps_per_episode}
        largest = max(("n_plus", "n_minus", "n_background"), key=lambda name: getattr(self, name))
        cells, context, days = (
            {largest: self.cell_count},
            {"context_dim": self.context_dim},
            {"days": self.days},
        )
        stored_days = {"days": min(self.days, MAX_FULL_RESOLUTION_DAYS)}
        products = [cells | day_shape, context | day_shape, cells | context, stored_days | day_shape]
        for factors in products + self.record * [
            {"record": 1} | days | cells | day_shape,
            days | cells | context,
        ]:
            if (size := math.prod(factors.values())) > _MAX_VALUES:
                assignments = ", ".join(f"{name}={getattr(self, name)}" for name in factors)
                raise WorkbenchError(
                    f"{assignments} need {size:,} values, and an array's limit is {_MAX_VALUES:,}; lower one"
                )
