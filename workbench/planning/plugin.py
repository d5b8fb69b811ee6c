"""The entry point of the planning study. It imports nothing slow."""

from workbench.core.paths import get_bundled_directory
from workbench.core.study import Study
from workbench.planning.settings import Settings

STUDY = Study(
    name="planning",
    title="Planning",
    short_title="Planning",
    question="Which actions steer a fitted system to a goal at the least cost?",
    menu_index=20,
    settings=Settings,
    run="workbench.planning.study:run_study",
    metrics="workbench.planning.study:compute_metrics",
    scores="workbench.planning.study:compute_scores",
    conclusion="workbench.planning.study:describe_conclusion",
    load_model="workbench.kalman.model:StateSpace.from_dataset",
    methods="workbench.planning.study:describe_methods",
    views="workbench.planning.views:build_sections",
    examples="workbench.planning.examples:EXAMPLES",
    simulates=True,
    live_page=True,
    method_changes={"0.3.0": "The cost divides channels by their SDs, and inputs by half their ranges."},
    tutorial=get_bundled_directory("notebooks") / "planning.ipynb",
)
