"""Display names of a scorecard's signatures and conditions."""

from typing import NamedTuple

import xarray as xr

from workbench.bci.settings import Settings


class Signature(NamedTuple):
    metric: str
    title: str
    chance: float
    two_sided: bool = False
    reported_sign: int = 0  # in mice, or 0 if unknown; docs/bci.md gives the second-hand source


SIGNATURES = {
    "surround": Signature(
        "residual sign accuracy", "Other somas predict the residual's sign (accuracy)", 0.5
    ),
    "error": Signature("error decoding correlation", "Residuals decode the error (correlation)", 0),
    "outcome": Signature("outcome AUC", "Residuals foretell success, one step before the end (AUC)", 0.5),
    "contrast_plus": Signature(
        "P+ error contrast", "P+ residual while error falls minus rises (z)", 0, True, 1
    ),
    "contrast_minus": Signature(
        "P− error contrast", "P− residual while error falls minus rises (z)", 0, True, -1
    ),
    "activity_change": Signature(
        "activity change slope", "That contrast follows each cell's change in activity (z per SD)", 0, True
    ),
    "learning": Signature("mean final success rate", "Success on the last day (share of episodes)", 0),
}


def get_condition_labels(scorecard: xr.Dataset) -> list[str]:
    """Return the conditions' display names. The condition ``intact`` is the run as set, lesions included."""
    lesions = scorecard["effect"].attrs.get("lesions", "")
    if "success_rate" in scorecard:  # a result's settings name its lesions
        lesions = ", ".join(Settings.from_source(scorecard).lesions)
    names = scorecard["condition"].values.tolist()
    return [f"lesioned ({lesions})" if name == "intact" and lesions else name for name in names]
