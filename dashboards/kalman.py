"""The page of the Kalman study."""

from workbench.app.page import StudyPage

INTRO = "A few hidden states, learned from the recording, forecast each channel and say how sure they are."


def build_page() -> StudyPage:
    return StudyPage("kalman", INTRO, ["resting-fmri", "reaching", "nile"])
