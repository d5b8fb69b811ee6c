"""The entry point of the bci study. It imports nothing slow."""

from workbench.bci.settings import Settings
from workbench.core.paths import get_bundled_directory
from workbench.core.study import Study

STUDY = Study(
    name="bci",
    title="BCI plasticity",
    short_title="BCI",
    question="Can a local dendritic rule learn a brain-computer interface?",
    menu_index=40,
    settings=Settings,
    run="workbench.bci.study:run_study",
    metrics="workbench.bci.study:compute_metrics",
    scores="workbench.bci.study:compute_scores",
    conclusion="workbench.bci.study:describe_conclusion",
    methods="workbench.bci.study:describe_methods",
    views="workbench.bci.views:build_sections",
    simulates=True,
    live_page=True,
    tutorial=get_bundled_directory("notebooks") / "bci.ipynb",
)
