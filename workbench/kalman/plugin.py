"""The entry point of the kalman study. It imports nothing slow."""

from workbench.core.paths import get_bundled_directory
from workbench.core.study import Study
from workbench.kalman.settings import Settings

STUDY = Study(
    name="kalman",
    title="Kalman forecasts",
    short_title="Kalman",
    question="What hidden dynamics drive a recording, and what comes next?",
    menu_index=10,
    settings=Settings,
    run="workbench.kalman.study:run_study",
    metrics="workbench.kalman.study:compute_metrics",
    scores="workbench.kalman.study:compute_scores",
    conclusion="workbench.kalman.study:describe_conclusion",
    load_model="workbench.kalman.model:StateSpace.from_dataset",
    methods="workbench.kalman.study:describe_methods",
    views="workbench.kalman.views:build_sections",
    examples="workbench.kalman.examples:EXAMPLES",
    default_example="resting-fmri",
    method_changes={
        "0.3.0": "Cross-validated forecast error selects the structure and size and calibrates intervals, "
        "and the backtest adds AR and VAR baselines and divides errors by the whole recording's SD. "
        "The conclusion compares errors by the interval of their difference. "
        "Spike counts get Poisson observations; observations=gaussian fits them as Gaussian."
    },
    tutorial=get_bundled_directory("notebooks") / "kalman.ipynb",
)
