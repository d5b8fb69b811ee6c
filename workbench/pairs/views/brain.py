"""The significant pairs on a glass brain, drawn by nilearn."""

import base64
import io
import warnings
from collections.abc import Sequence
from importlib.util import find_spec
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from workbench.core.errors import WorkbenchError
from workbench.core.formatting import format_name_list
from workbench.pairs.coupling import coupling_map
from workbench.pairs.settings import MNI_COORDINATES
from workbench.pairs.views.checklist import build_warnings
from workbench.pairs.views.matrices import COUPLING_LABEL
from workbench.plotting.view import Card, Note, Rows

_MAX_PAIRS = 50


def has_coordinates(result: xr.Dataset) -> bool:
    return all(name in result.coords for name in MNI_COORDINATES)


def _find_atlas_coordinates(result: xr.Dataset, atlas: Any, labels: Sequence[Any] | None) -> np.ndarray:
    from nilearn.plotting import find_parcellation_cut_coords

    try:
        centres, values = find_parcellation_cut_coords(atlas, return_label_names=True)
    except (TypeError, ValueError) as error:
        raise WorkbenchError(f"atlas must be a 3D image of integer labels: {error}") from error
    if labels is not None and len(labels) != len(values):
        raise WorkbenchError(
            f"labels has {len(labels)} names, but the atlas has {len(values)} regions besides the background"
        )
    names = [str(int(value)) for value in values] if labels is None else map(str, labels)
    centre_by_name = dict(zip(names, centres, strict=True))
    parcels = result["parcel"].values.astype(str).tolist()
    if unknown := [p for p in parcels + result["left_out_parcel"].values.tolist() if p not in centre_by_name]:
        raise WorkbenchError(
            f"the atlas has no region for the parcels {format_name_list(unknown, 3)}; "
            "give labels=, the parcel names in ascending order of the atlas's values"
        )
    return np.array([centre_by_name[name] for name in parcels])


def _get_coordinates(result: xr.Dataset) -> np.ndarray:
    if not has_coordinates(result):
        raise WorkbenchError(
            f"give atlas=, or fit a recording with {', '.join(MNI_COORDINATES)} on its channels"
        )
    coordinates = np.column_stack([result[name].values for name in MNI_COORDINATES])
    if unknown := result["parcel"].values[~np.isfinite(coordinates).all(axis=1)].astype(str).tolist():
        raise WorkbenchError(f"the parcels {format_name_list(unknown, 3)} have no finite MNI coordinates")
    return coordinates


def _select_strongest_pairs(result: xr.Dataset, count: int) -> np.ndarray:
    coupling = coupling_map(result).values * result["significant"].values
    coupling.flat[np.argsort(-abs(coupling), axis=None)[count:]] = 0
    return coupling


def plot_brain(
    result: xr.Dataset, atlas: Any = None, labels: Sequence[Any] | None = None, *, max_pairs: int = _MAX_PAIRS
) -> Any:
    """Draw the strongest significant pairs on a glass brain, as arrows from source to target.

    Parameters
    ----------
    result : xarray.Dataset
        A result of the pairs study.
    atlas : path or nibabel image, optional
        A 3D label image in MNI space. By default, the recording's ``mni_x``, ``mni_y`` and ``mni_z``
        channel coordinates locate the parcels.
    labels : sequence, optional
        The parcel name of each region of `atlas`, in ascending order of value and without the background.
        By default, a parcel's name is its value in the atlas.
    max_pairs : int, default 50
        The maximum number of arrows.

    Returns
    -------
    matplotlib.figure.Figure
        Sagittal, coronal and axial projections.
    """
    if not find_spec("nilearn"):
        raise WorkbenchError("the brain view needs nilearn; install neuro-workbench[brain]")
    from matplotlib.figure import Figure
    from nilearn.plotting import plot_connectome

    if max_pairs < 1:
        raise WorkbenchError(f"max_pairs={max_pairs} must be at least 1")
    coordinates = (
        _get_coordinates(result) if atlas is None else _find_atlas_coordinates(result, atlas, labels)
    )
    coupling = _select_strongest_pairs(result, max_pairs)
    figure = Figure(figsize=(10, 3.6))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "'adjacency_matrix' is not symmetric")
        # nilearn draws entry (i, j) as an arrow from i to j.
        plot_connectome(
            coupling.T,
            coordinates,
            node_color="grey",
            node_size=12,
            figure=figure,
            colorbar=bool(coupling.any()),
        )
    if coupling.any():
        figure.text(0.995, 0.995, COUPLING_LABEL, ha="right", va="top")  # above the colour bar
    return figure


def draw_brain(result: xr.Dataset) -> Rows:
    try:
        figure = plot_brain(result)
    except WorkbenchError as error:
        return [Note(f"No brain view: {error}.", "")]
    figure.savefig(image := io.BytesIO(), format="png", dpi=150)
    coupling, names = _select_strongest_pairs(result, _MAX_PAIRS), result["parcel"].values
    target, source = np.nonzero(coupling)
    table = pd.DataFrame(
        {"source": names[source], "target": names[target], "coupling": coupling[target, source]}
    )
    title = f"The strongest {len(table)} of {int(result['significant'].sum()):,} significant pairs"
    caption = "Arrows point from source to target, coloured by predictive coupling (SD per SD)."
    url = f"data:image/png;base64,{base64.b64encode(image.getvalue()).decode()}"
    markup = f'<img src="{url}" alt="{title}" style="width:100%;max-width:1000px">'
    card = Card(title, caption, html=markup, table=table, draw_figure=lambda: plot_brain(result))
    return [*build_warnings(result, [result["coupling_factors"].attrs["task"]]), [card]]
