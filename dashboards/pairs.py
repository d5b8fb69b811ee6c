"""The page of the pair operator."""

import asyncio

from workbench.app.downloads import Download
from workbench.app.fit_controller import FitOutcome, store_as_run
from workbench.app.page import StudyPage
from workbench.pairs.gate import get_gate
from workbench.pairs.reports import format_model_card
from workbench.runs.evidence import finalize_gate

INTRO = (
    "Do pairs of parcels predict held-out fMRI better than tuned simple models do, and which pairs replicate?"
)


class PairsPage(StudyPage):
    template = "pairs.html"

    async def finalize_gate(self) -> None:
        """Finalise the displayed result in its run's directory, as `workbench evidence finalize` does."""
        outcome = self.outcome
        assert outcome is not None
        run = outcome.run or await asyncio.to_thread(store_as_run, outcome.result)
        result = await asyncio.to_thread(finalize_gate, outcome.result, run.result_path)
        if self.outcome is outcome:
            self.tabs.active_title = "Evidence gate"
            self.show_outcome(FitOutcome(result, run), writes_url=True)

    def list_downloads(self) -> dict[str, Download | None]:
        downloads, result = super().list_downloads(), self.result
        if get_gate(result)["final"]:
            downloads["Model card"] = (
                "model_card.md",
                lambda path: path.write_text(format_model_card(result), "utf-8"),
            )
        return downloads


def build_page() -> StudyPage:
    return PairsPage("pairs", INTRO, ["planted-pairs", "band-passed-noise"])
