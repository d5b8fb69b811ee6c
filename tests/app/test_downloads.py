import json

import xarray as xr
from playwright.sync_api import expect

import workbench as wb
from tests.browser import click_button, download_file, enter_value, wait_until_drawn
from workbench.core.registry import get_study
from workbench.runs.report import make_report
from workbench.runs.run_store import find_run


def test_a_report_reuses_its_result():
    result = wb.run("planning", horizon=5).assign_attrs(conclusion="No fit would conclude this.")
    report = make_report(get_study("planning"), None, {}, {"horizon": 5}, result=result)
    assert b"No fit would conclude this." in report


def test_downloads_hold_a_kernel_result_and_the_pinned_one(app, tab, tmp_path):
    tab.goto(f"{app}/planning?horizon=9")
    tab.wait_for_url("**?horizon=9")
    expect(tab.locator(".provenance")).to_contain_text("Computed on cpu.")
    wait_until_drawn(tab)
    expect(tab.locator(".figure b").first).to_have_text(
        f"{wb.run('planning', horizon=9)['cost'][0].item():.3g}"
    )
    click_button(tab, "Pin")
    tab.get_by_label("Kernel", exact=True).select_option("workbench")
    enter_value(tab, "Goal", "-2,1")
    expect(tab.locator(".provenance")).to_contain_text(
        "Computed on cpu in the kernel workbench. Stored as run"
    )
    run = find_run(tab.url.partition("run=")[2].partition("&")[0])
    enter_value(tab, "Goal", "not a goal")  # downloads ignore the controls

    result, pinned = (wb.load(download_file(tab, label, tmp_path)) for label in ("Result", "Pinned result"))
    xr.testing.assert_identical(result, wb.load(run.result_path))
    assert (result["goal"].values.tolist(), pinned["goal"].values.tolist()) == ([-2, 1], [3, 2])
    assert "'goal': [-2.0, 1.0]" in download_file(tab, "Notebook", tmp_path).read_text()

    figures = tab.locator(".headline").text_content()
    tab.goto(download_file(tab, "Report", tmp_path).as_uri())
    expect(tab.locator(".headline")).to_have_text(figures)
    expect(tab.get_by_role("heading", name="The pinned result")).to_be_visible()
    expect(
        tab.get_by_role("cell", name=result.attrs["created"])
    ).to_be_visible()  # so it was not fitted again
    expect(tab.locator("h2:text-is('The pinned result') ~ div .bk-Figure").first).to_be_visible()


def test_the_gate_is_finalised_from_its_page(app, tab, tmp_path):
    tab.goto(f"{app}/pairs")
    click_button(tab, "Finalise the evidence gate")
    expect(tab.get_by_text("Written beside the gate")).to_be_visible()
    run = find_run(tab.url.partition("run=")[2].partition("&")[0])
    gate = json.loads((run.directory / "evidence_gate.json").read_text())
    assert (gate["final"], gate["claim_eligible"]) == (True, False)  # the example is simulated
    assert (
        download_file(tab, "Model card", tmp_path).read_text()
        == (run.directory / "model_card.md").read_text()
    )


def test_the_current_view_is_exported(app, tab, tmp_path):
    tab.goto(f"{app}/switching")
    tab.get_by_role("tab", name="Evidence").click()
    expect(tab.get_by_role("tab", name="Evidence")).to_have_attribute("aria-selected", "true")
    for label, signature in {"PDF": b"%PDF", "CSV": b"bits per spike"}.items():
        click_button(tab, "Export")
        path = download_file(tab, label, tmp_path)
        assert path.name == f"switching-evidence.{label.lower()}"
        assert signature in path.read_bytes()


def test_bci_downloads_hold_the_sweep_the_scorecards_and_the_pin(app, tab, tmp_path):
    def export_panels():
        click_button(tab, "Export")
        return download_file(tab, "CSV", tmp_path).read_text(encoding="utf-8")

    tab.goto(f"{app}/bci?days=3")
    expect(tab.locator(".conclusion")).to_contain_text("on day 3")
    tab.get_by_role("tab", name="Sweep").click()
    expect(tab.get_by_text("Click a cell to load it")).to_be_visible()
    assert len(export_panels().splitlines()) > 64
    result = wb.load(download_file(tab, "Result", tmp_path))
    assert {"effect", "success_rate_band"} <= set(result) and result.sizes["day"] == 3

    tab.get_by_role("tab", name="Scorecard").click()
    click_button(tab, "Pin")
    tab.locator("input[type=range]").first.press("ArrowRight")
    expect(tab.get_by_text("underlined above")).to_be_visible()
    expect(tab.get_by_text("Residuals decode the error")).to_have_count(2)
    assert "Pinned" in export_panels()
