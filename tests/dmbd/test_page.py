import numpy as np
import pandas as pd
from PIL import Image
from playwright.sync_api import expect

import workbench as wb
from tests.browser import click_button, download_file, upload_file
from workbench.dmbd.views import save_movie


def test_the_flock_plays_at_once_and_its_halves_are_different_objects(app, tab, tmp_path):
    tab.goto(f"{app}/dmbd")
    player, scrub = tab.locator("blanket-player"), tab.get_by_label("Time", exact=True)
    expect(scrub).not_to_have_value("0")

    def capture_canvas(canvas):
        return player.locator(canvas).evaluate("canvas => canvas.toDataURL()")

    scrub.fill("10")
    expect(tab.get_by_role("button", name="Play", exact=True)).to_be_visible()
    expect(player.locator(".clock")).to_have_text("t = 4")
    early, cursor = capture_canvas(".scatter"), player.locator(".cursor").bounding_box()["x"]
    player.locator(".traces").click(position={"x": 300, "y": 100})
    assert int(scrub.input_value()) > 50
    assert capture_canvas(".scatter") != early
    assert player.locator(".cursor").bounding_box()["x"] > cursor + 100

    rasters = {capture_canvas(".traces")}
    player.get_by_role("button", name="Class").click()
    expect(player.locator(".legend")).to_have_text("environmentboundaryinterior")
    rasters.add(capture_canvas(".traces"))
    player.get_by_label("Trial").select_option("Trial 1")
    assert len(rasters | {capture_canvas(".traces")}) == 3

    contents = {"Restarts": "Agreement over time", "Structure": "Transitions, P", "Roles": "What each role"}
    for name, content in contents.items():
        tab.get_by_role("tab", name=name).click()
        expect(tab.get_by_text(content)).to_be_visible()

    result = wb.load(download_file(tab, "Result", tmp_path))
    late, informed = result["object"].values[:, 60:], result["informed"].values
    assert sorted(np.median(late[..., informed == side]) for side in (1, -1)) == [1, 2]
    same = (late == np.median(late[..., informed == 1])) == (informed == 1)
    assert same.mean() > 0.85


def test_uploaded_tracks_are_fitted_saved_as_a_gif_and_pinned(app, tab, tmp_path):
    rng = np.random.default_rng(0)
    index = pd.MultiIndex.from_product(
        [[1, 2], range(15), range(6), ["x", "y"]], names=["trial", "time", "channel", "feature"]
    )
    tracks = pd.Series(rng.standard_normal(len(index)), index, name="signal").to_xarray().to_dataset()
    tab.goto(f"{app}/dmbd?data=tracks.nc&restarts=1&iterations=4")
    upload_file(tab, wb.save(tracks, tmp_path / "tracks.nc"))
    expect(tab.get_by_text("Showing tracks.nc")).to_be_visible()
    expect(tab.get_by_label("Time", exact=True)).to_have_attribute("max", "14")

    tab.get_by_label("Roles", exact=True).fill("3,0,0")
    tab.get_by_role("button", name="Fit", exact=True).click()
    expect(tab.get_by_text("roles=3,0,0 leaves objects no roles")).to_be_visible()

    result = wb.load(download_file(tab, "Result", tmp_path))
    tab.get_by_label("Trial", exact=True).select_option("Trial 2")
    click_button(tab, "Role")
    click_button(tab, "Export")
    with Image.open(path := download_file(tab, "GIF", tmp_path)) as movie:
        assert movie.n_frames == 15
    assert path.read_bytes() == save_movie(result, tmp_path / "expected.gif", 1, "role").read_bytes()

    tab.get_by_label("Time", exact=True).fill("4")
    click_button(tab, "Export")
    parts = pd.read_csv(download_file(tab, "CSV", tmp_path)).query("series == 'parts'")
    np.testing.assert_allclose(parts[["x", "y"]], result["signal"][1, 4])

    click_button(tab, "Pin")
    upload_file(tab, wb.save(result.isel(trial=[1, 0]), tmp_path / "reversed.nc"))
    expect(players := tab.locator("blanket-player")).to_have_count(2)
    for leader, trial, mode, step in ((0, "Trial 2", "Object", "9"), (1, "Trial 1", "Role", "6")):
        players.nth(leader).get_by_label("Trial").select_option(trial)
        players.nth(leader).get_by_role("button", name=mode).click()
        players.nth(leader).get_by_label("Time", exact=True).fill(step)
        expect(players.locator(".trial option:checked")).to_have_text([trial] * 2)
        expect(players.locator("[aria-pressed=true]")).to_have_text([mode] * 2)
        expect(players.locator(".clock")).to_have_text([f"t = {step}"] * 2)
        current, pinned = players.locator(".scatter").evaluate_all("all => all.map(one => one.toDataURL())")
        assert current == pinned
    click_button(tab, "Export")
    parts = pd.read_csv(download_file(tab, "CSV", tmp_path)).query("series == 'parts'")
    np.testing.assert_allclose(parts[["x", "y"]], np.tile(result["signal"][0, 6], (2, 1)))
