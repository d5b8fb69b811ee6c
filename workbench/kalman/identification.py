"""System identification: fit a model to a recording, and select its structure and size."""

from typing import Any

from workbench.core.errors import WorkbenchError, make_choice_error
from workbench.core.model import to_labelled_recording
from workbench.core.progress import SILENT, Progress
from workbench.core.validation import validate_integers
from workbench.kalman.batches import select_backend
from workbench.kalman.memory import compute_state_limit
from workbench.kalman.model import StateSpace
from workbench.kalman.poisson.selection import identify_poisson_model
from workbench.kalman.selection import select_model
from workbench.kalman.sequences import to_sequences
from workbench.kalman.settings import STRUCTURES, Settings
from workbench.kalman.shared_latents import Identifier

DEFAULT_ITERATIONS = 100


def identify(
    y: Any, u: Any = None, *, states: int | None = None, structure: str | None = None,
    iterations: int = DEFAULT_ITERATIONS, tolerance: float = 1e-5, noise: str = "diagonal",
    observations: str = "gaussian", progress: Progress = SILENT, device: str = "cpu",
) -> StateSpace:  # fmt: skip
    """Fit a linear dynamical system to a recording.

    Parameters
    ----------
    y : recording or array_like
        The observations, in any form that `StateSpace` accepts.
    u : array_like, optional
        The inputs, (time, input) or (trial, time, input). By default, the recording's.
    states : int, optional
        The number of latent states. By default, held-out data select it.
    structure : {"auto", "shared", "subspace", "autoregressive"}, optional
        Select by cross-validated forecast error and calibrate the intervals, as the Kalman study does.
        By default, the model is shared latents, and held-out likelihood selects their number.
    iterations : int, default 100
        The maximum number of EM iterations in each fit.
    tolerance : float, default 1e-5
        EM stops when an iteration gains less than this, in nats per observed value.
    noise : {"diagonal", "full"}, default "diagonal"
        The structure of ``R``, for shared latents.
    observations : {"gaussian", "poisson"}, default "gaussian"
        The observation model. ``poisson`` fits shared latents to spike counts, and returns a
        `PoissonStateSpace` without a readout. Bits per spike on validation data select its size and prior.
    progress : Progress, optional
        Receives each iteration.
    device : str, default "cpu"
        Where shared latents are fitted, as in `StateSpace.fit`.

    Returns
    -------
    StateSpace
        The model in the data's units, with their channel names and sampling interval.
    """
    if noise not in ("diagonal", "full"):
        raise WorkbenchError(f"noise={noise!r} must be one of diagonal, full")
    if structure is not None and structure not in STRUCTURES:
        raise make_choice_error("structure", structure, STRUCTURES)
    Settings(
        observations=observations, structure=structure or "auto", noise=noise
    )  # validates the combination
    if observations == "auto":
        raise make_choice_error("observations", observations, ("gaussian", "poisson"))
    if states is not None:
        validate_integers(1, states=states)
    recording = to_labelled_recording(y)
    data = to_sequences(y if recording is None else recording, u)
    identifier = Identifier(
        iterations, tolerance, noise, progress, select_backend(device, data, states, iterations)
    )
    if observations == "poisson":
        return identify_poisson_model(identifier, data, states, compute_state_limit(data))
    if structure is None:
        structure, states = "shared", states or identifier.select_state_count(data)
    return select_model(identifier, data, structure, states, compute_state_limit(data)).fit(identifier, data)
