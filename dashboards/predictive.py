"""The page of the predictive coding study."""

from workbench.app.page import StudyPage

INTRO = "Each layer predicts the one below it, errors travel back up, and every synapse learns locally."


def build_page() -> StudyPage:
    return StudyPage("predictive", INTRO, ["digits", "oddballs", "resting-fmri"])
