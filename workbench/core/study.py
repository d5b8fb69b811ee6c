"""Study, Example and Score: the plugin interface for commands, pages, reports and sweeps."""

from __future__ import annotations

import math
import re
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from workbench.core.errors import WorkbenchError
from workbench.core.settings import StudySettings

if TYPE_CHECKING:
    import xarray as xr

_RESERVED_NAMES = ("home", "runs", "data", "login", "logout", "static", "ws")
_LAZY_FIELDS = frozenset(
    [
        "run",
        "metrics",
        "scores",
        "conclusion",
        "methods",
        "views",
        "preview",
        "load_model",
        "export",
        "dry_run",
        "examples",
    ]
)


class Score(NamedTuple):
    """One row of `workbench.get_scores`.

    Parameters
    ----------
    name : str
        The model, baseline or control that was scored.
    kind : {"model", "baseline", "control"}
        A baseline is a simpler method on the same data. A control is the same analysis on a surrogate.
    metric : str
        What was measured.
    value : float
        The estimate, in the metric's units.
    low, high : float, optional
        Its 95% interval, or NaN where the study estimates none.
    """

    name: str
    kind: Literal["model", "baseline", "control"]
    metric: str
    value: float
    low: float = math.nan
    high: float = math.nan


@dataclass(frozen=True)
class Example:
    """A recording that `workbench.load` opens by name.

    Parameters
    ----------
    title : str
        The name shown on pages.
    credit : str
        Its source and licence, which every result on it carries.
    build : callable
        Returns the recording as a Dataset with a ``signal`` variable.
    simulated : bool, default False
        Whether results must be labelled as simulated.
    settings : dict, optional
        Study names mapped to the settings that replace that study's defaults on this recording.
    """

    title: str
    credit: str
    build: Callable[[], xr.Dataset]
    simulated: bool = False
    settings: dict[str, dict[str, Any]] = field(default_factory=dict)

    @property
    def label(self) -> str:
        """The title, marked if the recording is simulated."""
        return f"{self.title} (simulated)" if self.simulated else self.title


@dataclass(frozen=True, eq=False, repr=False)
class Study:
    """An analysis that turns a recording and settings into a result.

    Each function, and `examples`, may be given as a ``"package.module:name"`` string, which is imported at
    first use. That keeps ``workbench run --help`` fast.

    Parameters
    ----------
    name : str
        The name in commands, URLs and results: lower-case letters, digits, ``_`` and ``-``.
    title : str
        The heading of its page and report.
    settings : type
        A subclass of `StudySettings`.
    run : callable
        ``run(recording, settings, progress)`` returns a Dataset. The recording has ``signal(trial, time,
        channel)``, and ``settings.device`` is already ``cpu`` or ``cuda:N``.
    question : str, optional
        One line for the home page and ``--help``.
    short_title : str, optional
        The label in the navigation bar. By default, `title`.
    menu_index : int, default 100
        Studies are listed by this, and then by name.
    metrics : callable, optional
        ``metrics(result)`` returns the key figures by name. By default, the result's scalar variables.
    scores : callable, optional
        ``scores(result)`` returns a `Score` for the model, and for each baseline and control.
    conclusion : callable, optional
        ``conclusion(result)`` returns one or two sentences that say how good the result is.
    methods : callable, optional
        ``methods(result)`` returns a paragraph for a paper. By default, it lists the settings.
    views : callable, optional
        ``views(result)`` returns titles mapped to functions from a result to a plot. By default, each
        variable is plotted.
    preview : callable, optional
        ``preview(partial_result)`` plots what `run` passes to `progress` while it works.
    load_model : callable, optional
        ``load_model(result)`` returns the fitted `Model`, for `workbench.load_model`.
    export : callable, optional
        ``export(result, directory)`` writes further files into a stored run's directory.
    dry_run : callable, optional
        ``dry_run(recording, settings)`` returns the text of ``--dry-run``.
    examples : dict, optional
        Names mapped to `Example`.
    default_example : str, optional
        The name of the example that is used when no data are given.
    simulates : bool, default False
        Whether `run` accepts None for the recording.
    live_page : bool, default False
        Whether its page computes after every edit, instead of waiting for the Fit button.
    method_changes : dict, optional
        Releases of the workbench mapped to how the default method changed in each. ``workbench rerun``
        reports those that are newer than the result.
    tutorial : pathlib.Path, optional
        A notebook, which is also the template of its report. By default, one is generated.
    """

    name: str
    title: str
    settings: Any
    run: Any
    _: KW_ONLY
    question: str = ""
    short_title: str = ""
    menu_index: int = 100
    metrics: Any = None
    scores: Any = None
    conclusion: Any = None
    methods: Any = None
    views: Any = None
    preview: Any = None
    load_model: Any = None
    export: Any = None
    dry_run: Any = None
    examples: Any = field(default_factory=dict)
    default_example: str | None = None
    simulates: bool = False
    live_page: bool = False
    method_changes: dict[str, str] = field(default_factory=dict)
    tutorial: Path | None = None

    def __post_init__(self) -> None:
        if not re.fullmatch(r"[a-z][a-z0-9_-]*", self.name):
            raise WorkbenchError(
                f"name={self.name!r} must be a lower-case letter, then letters, digits, _ or -"
            )
        if self.name in _RESERVED_NAMES:
            raise WorkbenchError(f"name={self.name!r} is a route of the app; choose another name")
        if not (isinstance(self.settings, type) and issubclass(self.settings, StudySettings)):
            raise WorkbenchError(f"settings={self.settings!r} must be a subclass of wb.StudySettings")

    def __getattribute__(self, name: str) -> Any:
        value = super().__getattribute__(name)
        return resolve_name(value) if isinstance(value, str) and name in _LAZY_FIELDS else value

    @property
    def has_example(self) -> bool:
        """Whether the study can run without the user's data."""
        return self.simulates or self.default_example is not None

    def __repr__(self) -> str:
        return f"Study(name={self.name!r})"
