from pathlib import Path

import nbformat
from nbclient import NotebookClient
from playwright.sync_api import expect

STORED = Path(__file__).parents[1] / "stored" / "format1"


def test_a_notebooks_plots_draw_without_outside_requests(tab, tmp_path):
    path = str(STORED / "planning.nc")
    sources = [f"import workbench as wb\nwb.plot({path!r})", f"wb.view({path!r})"]
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(source) for source in sources])
    NotebookClient(notebook, kernel_name="python3").execute()
    page = '<!doctype html><meta charset="utf-8">'
    for output in (output.get("data", {}) for cell in notebook.cells for output in cell.outputs):
        script = output.get("application/javascript")
        page += output.get("text/html", "") + (f"<script>{script}</script>" if script else "")
    (tmp_path / "notebook.html").write_text(page, encoding="utf-8")
    tab.goto((tmp_path / "notebook.html").as_uri())
    expect(tab.locator(".bk-Figure")).to_have_count(9)
