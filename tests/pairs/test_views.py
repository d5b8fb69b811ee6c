import nibabel
import numpy as np
import pandas as pd
import pytest
from bokeh.models import ColorBar
from matplotlib.patches import FancyArrow

import workbench as wb
from tests.pairs.recordings import make_noise, run_debug_study
from workbench.core.errors import WorkbenchError
from workbench.pairs import plot_brain
from workbench.pairs.settings import MNI_COORDINATES
from workbench.pairs.views import brain, build_sections

CENTRES = np.array([[-40, -60, 0], [0, 0, 20], [40, -20, 40], [-20, 40, 20], [20, 20, 0]])


@pytest.fixture(scope="module")
def result():
    """Parcel 4 drives parcel 1, and parcel 2 is left out."""
    data = make_noise(8, 200, 5).assign_coords(channel=[1, 2, 3, 4, 5])
    data.signal.values[:, 1:, 0] += 0.6 * data.signal.values[:, :-1, 3]
    data.signal[..., 1] = 0
    coordinates = {name: ("channel", values) for name, values in zip(MNI_COORDINATES, CENTRES.T, strict=True)}
    return run_debug_study(data.assign_coords(coordinates), epochs=0)


def make_atlas():
    volume, affine = np.zeros((41, 41, 41), np.int16), np.diag([4.0, 4, 4, 1])
    affine[:3, 3] = -80
    for value, (i, j, k) in enumerate((CENTRES + 80) // 4, 1):
        volume[i - 1 : i + 2, j - 1 : j + 2, k - 1 : k + 2] = value
    return nibabel.Nifti1Image(volume, affine)


@pytest.mark.parametrize("locator", ["coordinates", "atlas values", "atlas labels"])
def test_the_arrow_points_from_the_source_to_the_target(result, locator):
    arguments = [] if locator == "coordinates" else [make_atlas()]
    if locator == "atlas labels":
        result = result.assign_coords(parcel=list("acde"), left_out_parcel=["b"])
        arguments.append(list("abcde"))
    arrows = plot_brain(result, *arguments, max_pairs=1).findobj(FancyArrow)
    tips = sorted(arrow.get_xy()[0].round().tolist() for arrow in arrows)
    assert tips == [[-60, 0], [-40, -60], [-40, 0]]  # parcel 1 in the three projections


def test_parcels_that_cannot_be_located_are_rejected(result):
    for invalid, arguments, message in (
        (result.drop_vars("mni_x"), [], "give atlas="),
        (result.assign_coords(mni_x=result.mni_x.where(result.parcel != 3)), [], "parcels 3 have no finite"),
        (result.assign_coords(parcel=[0, 2, 3, 4]), [make_atlas()], "no region for the parcels 0"),
        (result, [make_atlas(), ["background", *"abcde"]], "6 names, but the atlas has 5"),
        (result, ["absent.nii"], "3D image of integer labels"),
    ):
        with pytest.raises(WorkbenchError, match=message):
            plot_brain(invalid, *arguments)


def test_the_brain_section_names_the_missing_extra(result, monkeypatch):
    monkeypatch.setattr(brain, "find_spec", lambda name: None)
    assert "neuro-workbench[brain]" in brain.draw_brain(result)[0].text


def test_the_result_holds_each_training_subjects_map(result):
    assert not set(result.training_subject.values) & set(result.subject.values)
    assert (result.subject_coupling.sel(target=1, source=4) > 0.2).all()


def test_without_significant_pairs_the_colours_are_close_to_neutral():
    result = run_debug_study(make_noise(), epochs=0)
    root = build_sections(result)["Pair map"](result).__panel__().get_root()
    assert not result.significant.any()
    assert abs(result.coupling).max() < root.select_one({"type": ColorBar}).color_mapper.high / 4


def test_the_brain_is_exported_with_its_pairs(result, tmp_path):
    figure, table = wb.export(result, tmp_path, "svg", view="Brain")
    assert "<text" in figure.read_text()
    assert [4, 1] in pd.read_csv(table)[["source", "target"]].to_numpy().tolist()
