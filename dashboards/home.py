"""The home page."""

import base64
from functools import cache

from workbench.app.html_page import HtmlPage
from workbench.core.paths import get_bundled_directory
from workbench.core.registry import get_studies
from workbench.runs.library import list_entries
from workbench.runs.run_store import list_runs
from workbench.runs.run_tables import build_run_row

_MAX_LISTED_ITEMS = 5


@cache
def _encode_picture(study_name: str) -> str:
    """Return the data URL of the study's picture, or an empty string if it has none."""
    path = get_bundled_directory("dashboards") / "pictures" / f"{study_name}.webp"
    return f"data:image/webp;base64,{base64.b64encode(path.read_bytes()).decode()}" if path.exists() else ""


class HomePage(HtmlPage):
    template, route, title = "home.html", "", "Neuro workbench"

    def __init__(self) -> None:
        super().__init__()
        self.studies = [(study, _encode_picture(study.name)) for study in get_studies().values()]
        self.entries = [entry for entry in list_entries() if entry.is_listed][:_MAX_LISTED_ITEMS]
        runs = [run for run in list_runs() if not run.request_error][:_MAX_LISTED_ITEMS]
        self.recent_runs = [(run, build_run_row(run)) for run in runs]


def build_page() -> HomePage:
    return HomePage()
