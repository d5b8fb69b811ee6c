import os
import re
import zipfile

import psutil
import pytest
from playwright.sync_api import expect

import workbench as wb
from tests.browser import click_button, enter_value, open_monitored_tab, start_app
from tests.plugin.installation import install_distribution
from tests.runs.helpers import has_checkpoint, has_exited, invoke_command, wait_for_newest_run, wait_until
from workbench.runs.run_store import list_runs


@pytest.fixture(scope="module")
def shared_app(tmp_path_factory, plugin_directory):
    """The address of an app that has every test plugin, and the link that is its workspace."""
    directory = tmp_path_factory.mktemp("app")
    paths = [plugin_directory, *(install_distribution(name, directory / name) for name in ("live", "broken"))]
    (directory / "home").symlink_to(directory / "first")
    env = {"WORKBENCH_HOME": str(directory / "home"), "JUPYTER_DATA_DIR": str(directory / "jupyter")}
    with start_app(env=env | {"PYTHONPATH": os.pathsep.join(map(str, paths))}) as address:
        yield address, directory / "home"


@pytest.fixture
def toy_app(shared_app, workspace):
    """The shared app's address. During the test, it uses the test's own workspace."""
    address, link = shared_app
    link.with_name("next").symlink_to(workspace)
    link.with_name("next").replace(link)  # atomically, because a closed tab's page may still be polling
    return address


def get_run_checkbox(tab, run_id):
    return tab.locator("tbody tr", has_text=run_id).get_by_role("checkbox")


def fill(tab, **values):
    for label, value in values.items():
        enter_value(tab, label, value)


def test_a_fit_outlives_the_app_and_can_be_cancelled_killed_and_resumed(toy_app, browser, tmp_path):
    mine = wb.save(wb.load("nile") * 2, tmp_path / "mine.nc")
    with start_app() as app, open_monitored_tab(browser) as tab:
        tab.goto(f"{app}/toy")
        expect(tab.get_by_text("Showing nile")).to_be_visible()
        tab.locator("input[type=file]").set_input_files(mine)
        expect(tab.get_by_text("Showing mine.nc")).to_be_visible()
        fill(tab, Steps=100_000, Pause=0.02)
        click_button(tab, "Fit")
        expect(tab.get_by_text(re.compile(r"Walk ./2: \d+ of 100,000, up to .* left"))).to_be_visible()
        expect(tab.get_by_text(re.compile(r"So far \d+ positions"))).to_be_visible()
        path = tab.locator(".objective path").first
        expect(path).to_have_attribute("d", re.compile("L.*L"))
        heights = [-int(y) for y in re.findall(r" (\d+)", path.get_attribute("d"))]
        assert heights == sorted(heights)
        route = tab.url.removeprefix(app)
    run = wait_for_newest_run()
    assert run.get_status().state == "running"

    with open_monitored_tab(browser) as tab:
        tab.goto(toy_app + route)
        expect(tab.get_by_text(f"Run {run.id} on")).to_be_visible()
        expect(tab.get_by_label("Steps", exact=True)).to_have_value("100000")
        expect(tab.locator("#recording option:checked")).to_have_text("mine.nc")
        wait_until(lambda: has_checkpoint(run))
        kernel = psutil.Process(run.get_status().process["pid"])
        click_button(tab, "Cancel")
        expect(tab.get_by_text("was cancelled")).to_be_visible()
        wait_until(lambda: has_exited(kernel))

        click_button(tab, "Resume")
        expect(tab.get_by_text(re.compile("Walk ./2"))).to_be_visible()
        psutil.Process(run.get_status().process["pid"]).kill()
        expect(tab.get_by_text("failed: the kernel 'workbench' died")).to_be_visible()
        expect(tab.get_by_text("Computing on")).to_be_visible()

        run.reopen("workbench")  # as another tab or the command line would
        expect(tab.get_by_text("Starting the kernel")).to_be_visible()
        expect(tab.get_by_text("failed: the kernel")).to_have_count(0)


def test_a_stored_result_is_offered_and_browsers_share_nothing_unsaved(toy_app, browser, tab):
    invoke_command("run", "toy", "--steps", 7)
    stored = wait_for_newest_run()
    tab.goto(f"{toy_app}/toy?steps=7")
    expect(tab.get_by_text(f"Run {stored.id} had the same settings")).to_be_visible()
    assert len(list_runs()) == 1

    expect(tab.locator(".conclusion")).to_contain_text("took 7 steps")
    expect(tab.locator(".stale")).to_have_count(0)
    fill(tab, Steps=9)
    expect(tab.locator(".stale")).to_contain_text("is for steps=7 (now 9). Press Fit")
    with open_monitored_tab(browser) as other:
        other.goto(f"{toy_app}/toy?fault=refuse")
        expect(other.get_by_text("steps=5 is refused")).to_be_visible()
        expect(other.get_by_text("Showing nile")).to_be_visible()
        expect(other.get_by_label("Steps", exact=True)).to_have_value("5")

    click_button(tab, "Recompute")
    fresh = wait_until(lambda: list_runs()[:-2])[0]
    expect(tab.get_by_text(f"Stored as run {fresh.id}")).to_be_visible()
    assert fresh.request.settings["steps"] == 7
    expect(tab.get_by_label("Steps", exact=True)).to_have_value("9")
    expect(tab.locator(".stale")).to_contain_text("is for steps=7 (now 9). Press Fit")
    fill(tab, Steps=7)
    expect(tab.locator(".stale")).to_have_count(0)


def test_a_long_fit_starts_once_and_is_stored(toy_app, tab):
    tab.goto(f"{toy_app}/live?steps=8")
    expect(tab.locator(".conclusion")).to_contain_text("took 8 steps")
    assert not list_runs()

    tab.goto(f"{toy_app}/live?steps=100000&pause=0.05")  # its estimate sends it to a kernel
    expect(tab.get_by_text(re.compile(r"Run live-\w+ on"))).to_be_visible()
    fill(tab, Steps=3)
    expect(tab.locator(".conclusion")).to_contain_text("took 3 steps")
    assert [run.get_status().state for run in list_runs()] == ["cancelled"]
    tab.wait_for_url(re.compile(r"/live\?steps=3&pause=0.05$"))

    fill(tab, Steps=50)  # 2.5 s, which the study underestimates
    expect(tab.get_by_text("Stored as run")).to_be_visible()
    run = list_runs()[0]
    assert (run.get_status().state, run.get_status().kernel) == ("done", None)
    assert wb.load(run.result_path).attrs["conclusion"] == tab.locator(".conclusion").inner_text()


def test_the_page_of_runs_compares_exports_opens_and_deletes(toy_app, tab, tmp_path):
    tab.goto(f"{toy_app}/runs")
    expect(tab.get_by_text("There are no runs yet")).to_be_visible()
    invoke_command("run", "toy", "--steps", 7)
    invoke_command("run", "toy", wb.save(wb.load("nile"), tmp_path / "<i>x.nc"), "--steps", 11)
    second, first = list_runs()
    expect(tab.get_by_text("<i>x.nc", exact=True)).to_be_visible()
    for run in (first, second):
        get_run_checkbox(tab, run.id).click()
    click_button(tab, "Compare")
    expect(tab.locator("table", has_text="What differs")).to_contain_text("steps711")
    expect(tab.get_by_role("cell", name="end <b>a/b</b>", exact=True)).to_be_visible()
    tab.get_by_role("tab", name="Length").click()
    for count in (8, 12):
        expect(tab.get_by_text(f"{count} positions")).to_be_visible()

    get_run_checkbox(tab, first.id).click()
    with tab.expect_download() as download:
        click_button(tab, "Export")
    assert f"{second.id}/result.nc" in zipfile.ZipFile(download.value.path()).namelist()
    click_button(tab, "Delete")
    expect(tab.get_by_role("alert")).to_contain_text(
        f"1 run, with results, logs and checkpoints: {second.id}."
    )
    assert second.directory.exists()
    tab.get_by_role("button", name="Delete for good").dblclick()
    expect(get_run_checkbox(tab, second.id)).to_have_count(0)
    expect(tab.get_by_role("alert")).to_have_count(0)
    assert not second.directory.exists()

    get_run_checkbox(tab, first.id).click()
    tab.locator(f"a[href$='{first.id}']").click()
    expect(tab.get_by_text(f"Stored as run {first.id}")).to_be_visible()


def test_a_minimal_plugin_has_a_page_beside_a_broken_one(toy_app, tab):
    tab.goto(toy_app)
    menu_button, links = tab.get_by_role("button", name="Pages"), tab.locator("nav a")
    expect(links.last).to_have_text("Runs")
    for width in (1920, 1366, 1024, 390):
        tab.set_viewport_size({"width": width, "height": 800})
        assert tab.locator(".header").bounding_box()["height"] < 80
        expect(tab.get_by_label("Toggle theme")).to_be_in_viewport(ratio=1)
        if width != 1366:  # there it depends on the number of studies
            expect(menu_button).to_be_visible(visible=width < 1366)
        if is_collapsed := menu_button.is_visible():
            menu_button.press("Enter")
        for link in links.all():
            expect(link).to_be_in_viewport(ratio=0.99)
        if is_collapsed:
            tab.keyboard.press("Escape")
            expect(links.first).to_be_hidden()
    tab.set_viewport_size({"width": 1024, "height": 800})
    menu_button.click()
    links.filter(has_text="Moving average").click()
    expect(tab.get_by_text("Showing resting-fmri")).to_be_visible()
    expect(tab.locator(".conclusion")).to_contain_text("Moving average has no baseline or control")
    expect(tab.locator(".bk-Figure")).to_have_count(1)
    fill(tab, Window=9)
    click_button(tab, "Fit")
    tab.wait_for_url(re.compile(r"/smoothing\?window=9$"))
