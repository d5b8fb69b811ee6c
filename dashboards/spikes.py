"""The page of the spike study."""

from workbench.app.page import StudyPage

INTRO = (
    "A predictor learns, bin by bin, which spikes come next. "
    "For a real population, run “workbench data fetch linear-track”."
)


def build_page() -> StudyPage:
    return StudyPage("spikes", INTRO, ["spiking-population", "grasshopper"])
