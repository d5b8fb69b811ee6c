"""The entry point of the switching study. It imports nothing slow."""

from workbench.core.paths import get_bundled_directory
from workbench.core.study import Study
from workbench.switching.settings import Settings

STUDY = Study(
    name="switching",
    title="Switching states",
    short_title="Switching",
    question="Does the recording switch between discrete states, and when?",
    menu_index=15,
    settings=Settings,
    run="workbench.switching.study:run_study",
    metrics="workbench.switching.conclusions:compute_metrics",
    scores="workbench.switching.conclusions:compute_scores",
    conclusion="workbench.switching.conclusions:describe_conclusion",
    methods="workbench.switching.conclusions:describe_methods",
    load_model="workbench.switching.study:load_model",
    views="workbench.switching.views:build_sections",
    examples="workbench.switching.examples:EXAMPLES",
    default_example="foraging",
    tutorial=get_bundled_directory("notebooks") / "switching.ipynb",
)
