"""The page of the Markov blanket study."""

from workbench.app.page import StudyPage
from workbench.dmbd.examples import EXAMPLES

INTRO = "From how its parts move, the model finds a system's objects, their boundaries and their interiors."


def build_page() -> StudyPage:
    return StudyPage("dmbd", INTRO, list(EXAMPLES))
