"""The page of the planning study."""

from functools import partial

from workbench.app.page import StudyPage
from workbench.planning.views import build_sections

INTRO = "Two planners push a puck, or your recorded system, to a goal: one exactly, one by trial and error."


def build_page() -> StudyPage:
    build_draggable_sections = partial(build_sections, on_goal=lambda goal: page.apply(goal=goal))
    page: StudyPage = StudyPage("planning", INTRO, [None, "tethered-puck"], build_draggable_sections)
    return page
