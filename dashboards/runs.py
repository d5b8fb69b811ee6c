"""The page of stored runs."""

from workbench.app.runs_page import RunsPage


def build_page() -> RunsPage:
    page = RunsPage()
    page.run_in_background(page.poll)
    return page
