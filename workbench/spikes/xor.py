"""A binary raster's XOR with its online prediction, and the inverse."""

from typing import Any

import numpy as np

from workbench.core.errors import WorkbenchError
from workbench.spikes.counts import to_count_array
from workbench.spikes.model import CHUNK_BINS, SpikePredictor


def _apply_xor(bits: Any, settings: dict[str, Any], *, recovering: bool) -> np.ndarray:
    rows = to_count_array(bits)
    if rows.ndim != 2:
        raise WorkbenchError(f"the raster has shape {rows.shape}, not (time, channel)")
    predictor = SpikePredictor(rows.shape[1], **settings)
    raster, output = predictor._to_raster(rows), np.empty(rows.shape, bool)
    if rows.max(initial=0) > 1:
        raise WorkbenchError(f"XOR takes 0 and 1, but there is a count of {rows.max()}; encode keeps counts")
    chunk_steps = max(1, CHUNK_BINS // predictor.channels)
    for start in range(0, len(raster), chunk_steps):
        chunk = raster[start : start + chunk_steps]
        p = predictor._run(chunk, predictor.threshold if recovering else np.inf)
        output[start : start + chunk_steps] = chunk ^ (p > predictor.threshold)
    return output.view(np.uint8)


def predict_and_xor(spikes: Any, **settings: Any) -> tuple[np.ndarray, int]:
    """Return the XOR of a binary raster with its online prediction.

    Parameters
    ----------
    spikes : array_like, shape (time, channel)
        Zeros and ones.
    **settings
        ``history``, ``learning_rate``, ``threshold`` and ``seed``, as for `SpikePredictor`.

    Returns
    -------
    errors : numpy.ndarray of uint8, shape (time, channel)
        1 where the prediction was wrong.
    correct : int
        The number of bins that were predicted correctly.
    """
    errors = _apply_xor(spikes, settings, recovering=False)
    return errors, errors.size - int(np.count_nonzero(errors))


def xor_and_recover(errors: Any, **settings: Any) -> np.ndarray:
    """Invert `predict_and_xor`. There is no checksum, so use `encode` for storage.

    Parameters
    ----------
    errors : array_like, shape (time, channel)
        The first output of `predict_and_xor`, which must have had the same settings.
    **settings
        ``history``, ``learning_rate``, ``threshold`` and ``seed``, as for `SpikePredictor`.

    Returns
    -------
    numpy.ndarray of uint8, shape (time, channel)
        The original raster.
    """
    return _apply_xor(errors, settings, recovering=True)
