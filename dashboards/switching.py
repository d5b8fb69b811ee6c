"""The page of the switching study."""

from workbench.app.page import StudyPage

INTRO = (
    "A hidden Markov model divides the recording into states, and held-out data test whether they are real."
)


def build_page() -> StudyPage:
    return StudyPage("switching", INTRO, ["foraging", "rhythms"])
