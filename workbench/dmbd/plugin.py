"""The entry point of the dmbd study. It imports nothing slow."""

from workbench.core.paths import get_bundled_directory
from workbench.core.study import Study
from workbench.dmbd.settings import Settings

STUDY = Study(
    name="dmbd",
    title="Markov blankets",
    short_title="Blankets",
    question="Which parts form an object, and where is its boundary?",
    menu_index=30,
    settings=Settings,
    run="workbench.dmbd.study:run_study",
    metrics="workbench.dmbd.study:compute_metrics",
    scores="workbench.dmbd.study:compute_scores",
    conclusion="workbench.dmbd.study:describe_conclusion",
    load_model="workbench.dmbd.model:DMBD.from_dataset",
    methods="workbench.dmbd.study:describe_methods",
    views="workbench.dmbd.views:build_sections",
    preview="workbench.dmbd.views:draw_preview",
    examples="workbench.dmbd.examples:EXAMPLES",
    default_example="flock",
    method_changes={
        "0.3.0": "Runs test coupling and the blanket's zeros on held-out data, and restart agreement ignores "
        "the names of classes. With many trials, the search of each restart reads a subset of them."
    },
    tutorial=get_bundled_directory("notebooks") / "dmbd.ipynb",
)
