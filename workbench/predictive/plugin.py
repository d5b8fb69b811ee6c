"""The entry point of the predictive study. It imports nothing slow."""

from workbench.core.paths import get_bundled_directory
from workbench.core.study import Study
from workbench.predictive.settings import Settings

STUDY = Study(
    name="predictive",
    title="Predictive coding",
    short_title="Predictive",
    question="How do prediction errors move through a hierarchy that learns?",
    menu_index=70,
    settings=Settings,
    run="workbench.predictive.study:run_study",
    metrics="workbench.predictive.study:compute_metrics",
    scores="workbench.predictive.study:compute_scores",
    conclusion="workbench.predictive.study:describe_conclusion",
    load_model="workbench.predictive.study:load_model",
    methods="workbench.predictive.study:describe_methods",
    views="workbench.predictive.views:build_sections",
    examples="workbench.predictive.examples:EXAMPLES",
    default_example="digits",
    method_changes={
        "0.3.0": "A recording's inputs are used, and each channel's own past where validation prefers it. "
        "Training keeps the filter stable and ends on all training steps. hidden also sizes the generator. "
        "Surprise is also compared with the autoregression's whitened error. "
        "A classifier's learning rates and initial weights depend on hidden; those of 256,256 are unchanged."
    },
    tutorial=get_bundled_directory("notebooks") / "predictive.ipynb",
)
