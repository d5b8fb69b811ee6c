import base64
import io
import re
import shutil

import numpy as np
import pandas as pd
from PIL import Image
from playwright.sync_api import expect

import workbench as wb
from tests.browser import click_button, download_file, enter_value, upload_file
from tests.io.writers import write_phy


def get_property(tab, name):
    return tab.locator(f"dt:text-is('{name}') + dd")


def read_opacity(image):
    content = base64.b64decode(image.get_attribute("src").partition(",")[2])
    return np.asarray(Image.open(io.BytesIO(content)))[..., 3]


def test_spikes_are_binned_joined_aligned_and_fitted(app, tab, tmp_path):
    rng = np.random.default_rng(0)
    times = np.sort(rng.uniform(0, 20, 900))
    units = np.where(times < 10, rng.integers(0, 2, 900), rng.integers(0, 3, 900))  # unit 2 starts late
    pd.DataFrame({"unit": units, "spike_time": times}).to_csv(tmp_path / "units.csv", index=False)
    clock = np.arange(0, 20.5, 0.05)
    pd.DataFrame({"time": clock, "pupil": np.sin(clock)}).to_csv(tmp_path / "eye.csv", index=False)
    pd.DataFrame({"cue": [2.0, 6, 11, 15]}).to_csv(tmp_path / "cues.csv", index=False)

    tab.goto(app)
    tab.get_by_role("link", name="Open your recording").click()
    upload_file(tab, tmp_path / "units.csv")
    expect(tab.get_by_role("alert")).to_contain_text("units.csv holds spike times")
    expect(tab.get_by_label("Bin width", exact=True)).to_have_attribute("aria-invalid", "true")
    enter_value(tab, "Bin width", 0.1)
    raster = read_opacity(tab.get_by_alt_text("Spike raster"))
    assert raster.shape == (3, 200) and not raster[2, :100].any() and raster[2, 100:].any()

    tab.get_by_text("Join behaviour and inputs").click()
    tab.get_by_label("Upload behaviour").set_input_files(tmp_path / "eye.csv")
    expect(get_property(tab, "Behaviour")).to_have_text("pupil")
    tab.get_by_text("Align trials").click()
    tab.get_by_label("Upload events").set_input_files(tmp_path / "cues.csv")
    expect(tab.get_by_role("alert")).to_contain_text("align_window=")
    enter_value(tab, "Align window", "-1,2")
    expect(get_property(tab, "Shape")).to_have_text("4 trials × 30 steps × 3 channels")
    enter_value(tab, "Name", "<b>mouse 7</b>")
    expect(tab.get_by_role("heading", name="<b>mouse 7</b>")).to_be_visible()
    expect(tab.get_by_text("needs inputs")).to_contain_text("Planning")

    tab.locator("#suitable").get_by_text("Spike prediction").click()
    expect(tab.get_by_text("Showing units.csv")).to_be_visible()
    tab.reload()  # the URL that the fit wrote
    expect(tab.get_by_text("4 trials × 30 steps × 3 channels")).to_be_visible()
    options = wb.load(download_file(tab, "Result", tmp_path)).attrs["read_options"]
    assert all(text in options for text in ("eye.csv", "cues.csv", '"bin_width": 0.1'))

    tab.goto(f"{app}/spikes")  # another visit lists the entry, with its options
    tab.get_by_label("Recording", exact=True).select_option(label="<b>mouse 7</b>")
    expect(tab.get_by_text("4 trials × 30 steps × 3 channels")).to_be_visible()
    expect(tab.locator("#recording option", has_text="eye.csv")).to_have_count(0)


def test_a_path_shows_its_gaps_and_artefacts_and_its_entry_can_be_removed(app, tab, tmp_path):
    table = pd.DataFrame(np.random.default_rng(0).normal(size=(200, 2)), columns=["left", "right"])
    table.loc[50:59, "right"], table.loc[120, "left"] = np.nan, -9999
    table.assign(seconds=np.arange(200) / 4).to_csv(path := tmp_path / "lfp.csv", index=False)
    tab.goto(f"{app}/data?data=elsewhere.csv")
    expect(tab.get_by_role("alert")).to_contain_text("'elsewhere.csv' is not in this workspace")
    enter_value(tab, "Or open a path on the server", tmp_path / "absent.csv")
    expect(tab.get_by_role("alert").last).to_contain_text("absent.csv")
    enter_value(tab, "Or open a path on the server", path)
    gaps = read_opacity(tab.get_by_alt_text("Map of missing values"))
    assert np.argwhere(gaps).tolist() == [[1, step] for step in range(50, 60)]
    assert tab.get_by_label("Trace of right").locator("path").get_attribute("d").count("M") == 2
    expect(get_property(tab, "Time")).to_contain_text("(4 Hz), from the column 'seconds'")
    expect(tab.get_by_text("masked 1 isolated artefact: -9999 in channel left")).to_be_visible()
    assert str(tmp_path.name) not in tab.url

    click_button(tab, "Remove from the library")
    expect(tab.get_by_role("alert")).to_contain_text(
        "removes lfp.csv and its read options, and deletes no file"
    )
    tab.get_by_role("button", name="Remove for good").dblclick()
    expect(tab.get_by_role("link", name="lfp.csv")).to_have_count(0)
    expect(tab.get_by_role("alert")).to_have_count(0)
    assert path.exists()


def test_each_recording_keeps_its_options_and_each_url_its_own(app, tab, tmp_path):
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.poisson(0.3, (80, 3)), columns=["<b>x</b>", "a, b", "dF/F"])
    table.assign(note="calm").to_csv(path := tmp_path / "counts.csv")
    tab.goto(f"{app}/spikes")
    upload_file(tab, path)
    expect(tab.get_by_text("Columns set aside: 'note'")).to_be_visible()
    tab.wait_for_url(re.compile("counts.csv"))
    all_channels_url = tab.url
    tab.get_by_text("Preview, channels and reading").click()
    tab.get_by_text("Time and channels").click()
    for name in ("<b>x</b>", "a, b"):
        tab.get_by_role("checkbox", name=name, exact=True).check()
    expect(get_property(tab, "Shape")).to_contain_text("80 steps × 2 channels")
    tab.wait_for_url(re.compile("channels=a"))
    two_channels_url = tab.url

    write_phy(tmp_path / "sorted", np.sort(rng.integers(0, 300_000, 2000)), rng.integers(0, 4, 2000))
    upload_file(tab, shutil.make_archive(tmp_path / "sorted", "zip", tmp_path, "sorted"))
    expect(tab.get_by_text("sorted holds spike times")).to_be_visible()
    enter_value(tab, "Bin width", 0.1)
    expect(tab.get_by_text("Showing sorted.zip")).to_be_visible()
    for name, shape in {
        "counts.csv": "80 steps × 2 channels",
        "sorted.zip": "100 steps × 4 channels",
    }.items():
        tab.get_by_label("Recording", exact=True).select_option(label=name)
        expect(get_property(tab, "Shape")).to_contain_text(shape)
    upload_file(tab, path)  # the same bytes
    expect(tab.get_by_role("checkbox", name="a, b", exact=True)).to_be_checked()
    expect(tab.locator("#recording option", has_text="counts.csv")).to_have_count(1)

    for url, channel_count in ((all_channels_url, 3), (two_channels_url, 2)):
        tab.goto(url)
        expect(tab.get_by_text(f"80 steps × {channel_count} channels")).to_be_visible()
