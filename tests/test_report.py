import subprocess
import sys

from playwright.sync_api import expect

import workbench as wb


def test_a_report_draws_offline_and_keeps_names_as_text(tab, tmp_path):
    markup = "<img src=x onerror=alert(1)>"
    recording = wb.load("reaching").assign_coords(variable=[markup, "$$y$$", "dF/F", "=1+1"])
    source = wb.save(recording.assign_attrs(credit=f"</script>{markup}"), tmp_path / "it's {mine}.nc")
    command = [
        "report",
        "kalman",
        source,
        "--states",
        "3",
        "--iterations",
        "4",
        "--out",
        tmp_path / "report.html",
    ]
    subprocess.run([sys.executable, "-m", "workbench", *command], check=True)

    tab.goto((tmp_path / "report.html").as_uri())
    expect(tab.get_by_text(f"{markup}: R²")).to_be_visible()
    expect(tab.locator("h1 + .conclusion")).not_to_be_empty()
    expect(tab.get_by_text("model with 3 states").first).to_be_visible()
    expect(tab.get_by_role("row", name="iterations 4")).to_be_visible()
    expect(tab.get_by_text("Showing it's {mine}.nc")).to_be_visible()
    expect(tab.locator(".bk-Figure")).to_have_count(28)
    assert tab.locator("img").count() == 0
