import av
import numpy as np
import panel as pn
import pytest
import xarray as xr
from PIL import Image, ImageColor

import workbench as wb
from workbench.core.errors import WorkbenchError
from workbench.dmbd import systems, views
from workbench.dmbd.views.animation_data import AnimationData
from workbench.io.netcdf import read_netcdf

FAST_SETTINGS = {"progress": False, "restarts": 1, "iterations": 4, "roles": (1, 1, 1), "latents": (1, 1, 1)}


@pytest.fixture(scope="module")
def cradle():
    return wb.run("dmbd", systems.cradle(trials=2, frames=12), **FAST_SETTINGS)


def test_movies_contain_every_frame(cradle, tmp_path):
    with Image.open(views.save_movie(cradle, tmp_path / "cradle.gif")) as gif:
        assert gif.n_frames == 12
    with av.open(views.save_movie(cradle, tmp_path / "cradle.mp4", trial=1, colour_by="role")) as file:
        frames = [frame.to_ndarray(format="gray").astype(int) for frame in file.decode()]
    assert len(frames) == 12
    assert (np.abs(frames[0] - frames[-1])[:440] > 40).sum() > 1000


def test_invalid_movie_arguments_are_rejected(cradle, tmp_path):
    invalid_arguments = {
        ".gif or .mp4": ["a.avi"],
        "trial=5": ["a.gif", 5],
        "did you mean 'role'": ["a.gif", 0, "roles"],
    }
    for message, (name, *options) in invalid_arguments.items():
        with pytest.raises(WorkbenchError, match=message):
            views.save_movie(cradle, tmp_path / name, *options)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("shape", [(1,), (15, 2)], ids=["one part with one feature", "missing data"])
def test_every_view_draws_ragged_data_and_previews(shape, tmp_path):
    rng, updates = np.random.default_rng(0), []
    trials = [
        np.where(rng.random((n, *shape)) < 0.2, np.nan, rng.standard_normal((n, *shape))) for n in (9, 20)
    ]
    settings = FAST_SETTINGS | {"objects": 2, "transitions": "per_part", "iterations": 12}
    result = wb.run(
        "dmbd",
        trials,
        **settings | {"progress": lambda update: update.preview and updates.append(update.preview())},
    )
    for section in views.build_sections(result).values():
        assert pn.panel(section(result)).get_root().references()
    assert len(updates) > 2
    for partial in updates:
        assert views.draw_preview(read_netcdf(wb.save(partial, tmp_path / "p.nc"))).references()
    np.testing.assert_array_equal(updates[-1]["label"][0], result["label"][1])
    assert views.save_movie(result, tmp_path / "a.gif").stat().st_size > 1000


def test_channel_names_are_escaped(cradle):
    name = "</span><script>alert(1)</script>"
    named = cradle.assign_coords(channel=xr.DataArray([name] * 5, dims="channel"))
    markup = views.animation(named)[-2].object.children[0].text
    assert "alert(1)" in markup and name not in markup


@pytest.mark.parametrize("suffix", [".gif", ".mp4"])
def test_a_movie_replaces_only_an_earlier_movie(cradle, tmp_path, suffix):
    Image.new("L", (4, 4)).save(path := tmp_path / f"mine{suffix}", "GIF")
    original = path.read_bytes()
    with pytest.raises(WorkbenchError, match="is not a movie"):
        views.save_movie(cradle, path)
    assert path.read_bytes() == original
    first = views.save_movie(cradle, path, overwrite=True).read_bytes()
    assert views.save_movie(cradle, path, trial=1).read_bytes() not in (original, first)


@pytest.mark.parametrize("colour_by", ["class", "role", "object"])
def test_a_movies_legend_has_each_colour_that_the_player_uses(cradle, tmp_path, colour_by):
    colouring = AnimationData(cradle, np.array([0])).colourings[colour_by]
    with Image.open(views.save_movie(cradle, tmp_path / "a.gif", colour_by=colour_by)) as gif:
        legend = np.array(gif.convert("RGB"), int)[552:]
    for index in np.unique(colouring.most_probable):
        assert (abs(legend - ImageColor.getrgb(colouring.colours[index])).max(axis=2) < 12).sum() > 30
