"""Simulated fMRI whose directed coupling is known."""

import numpy as np
import xarray as xr

from workbench.core.study import Example

_NETWORKS = ("Visual", "Motor", "Attention", "Control", "Default")
_TR, _GROUP_SIZE, _BURN_IN = 1.5, 6, 70


def _compute_hrfs(peaks: np.ndarray) -> np.ndarray:
    """Return double-gamma haemodynamic responses, (step, parcel)."""
    from scipy.special import gamma

    t = np.arange(0, 30, _TR)[:, None]
    return np.exp(-t) * (t**peaks / gamma(peaks + 1) - t ** (peaks + 10) / gamma(peaks + 11) / 6)


def _sample_components(rng: np.random.Generator, parcels: int, rank: int) -> np.ndarray:
    """Return components of unit norm, (rank, target, source), each from one group of parcels to another."""
    targets, sources = np.zeros((2, rank, parcels))
    for target, source in zip(targets, sources, strict=True):
        chosen = rng.permutation(parcels)
        target[chosen[:_GROUP_SIZE]] = rng.uniform(0.6, 1.4, _GROUP_SIZE) * rng.choice([-1, 1], _GROUP_SIZE)
        source[chosen[_GROUP_SIZE : 2 * _GROUP_SIZE]] = rng.uniform(0.6, 1.4, _GROUP_SIZE)
    components = targets[:, :, None] * sources[:, None]
    return components / np.linalg.norm(components, axis=(1, 2), keepdims=True)


def planted(
    seed: int = 0,
    *,
    subjects: int = 12,
    steps: int = 400,
    parcels: int = 60,
    rank: int = 4,
    coupling: float = 0.6,
    shared_noise: float = 0.0,
    hrf_jitter: float = 0.0,
    features: int = 0,
    segments: int = 1,
) -> xr.Dataset:
    """Simulate an fMRI recording with known directed coupling.

    Activity follows ``z(t) = 0.4 z(t-1) + W z(t-1) + B s(t-1) + noise``, and is observed through a
    haemodynamic response and white noise.

    Parameters
    ----------
    seed : int, default 0
        The random seed.
    subjects, steps, parcels : int
        The numbers of subjects, of volumes in each run (1.5 s apart), and of parcels (at least 12).
    rank : int, default 4
        The number of components of W. Each connects 6 source parcels to 6 target parcels.
    coupling : float, default 0.6
        The norm of each component.
    shared_noise : float, default 0
        The SD of noise that parcels share, which adds dependence that is not coupling.
    hrf_jitter : float, default 0
        The SD across parcels of the haemodynamic peak time, in seconds.
    features : int, default 0
        The number of stimulus features.
    segments : int, default 1
        The number of stimulus segments. Every subject has one run of each.

    Returns
    -------
    xarray.Dataset
        ``signal(trial, time, channel)``, W as ``planted(target, source)``, and any ``inputs``.
    """
    rng = np.random.default_rng(seed)
    components, total_steps = coupling * _sample_components(rng, parcels, rank), steps + _BURN_IN
    response = _compute_hrfs(np.clip(rng.normal(5, hrf_jitter, parcels), 3, 8))
    stimulus = rng.standard_normal((segments, total_steps, features))
    for t in range(1, total_steps):
        stimulus[:, t] = 0.6 * stimulus[:, t - 1] + 0.8 * stimulus[:, t]
    tuning = rng.normal(0, 0.5 / max(features, 1) ** 0.5, (features, parcels)) * (rng.random(parcels) < 0.5)
    noise_loadings = rng.normal(0, shared_noise / 3**0.5, (3, parcels))

    z = rng.standard_normal((subjects, segments, total_steps, parcels))
    z += rng.standard_normal((*z.shape[:3], 3)) @ noise_loadings
    z[:, :, 1:] += stimulus[:, :-1] @ tuning
    gains = rng.uniform(0.8, 1.2, (subjects, rank))
    dynamics = 0.4 * np.eye(parcels) + np.einsum("nr,rts->nst", gains, components)
    for t in range(1, total_steps):
        z[:, :, t] += z[:, :, t - 1] @ dynamics
    bold = np.zeros((subjects, segments, steps, parcels))
    for lag, weight in enumerate(response):
        bold += weight * z[:, :, _BURN_IN - lag : total_steps - lag]
    bold = bold / bold.std(axis=2, keepdims=True) + rng.normal(0, 0.5, bold.shape)

    network = np.array(_NETWORKS)[np.arange(parcels) * len(_NETWORKS) // parcels]
    signal = bold.reshape(-1, steps, parcels).astype(np.float32)
    recording = xr.Dataset(
        {
            "signal": (("trial", "time", "channel"), signal, {"units": "a.u."}),
            "planted": (("target", "source"), components.sum(axis=0)),
        },
        {
            "time": ("time", _TR * np.arange(steps), {"units": "s"}),
            "channel": [f"{name} {index + 1}" for index, name in enumerate(network)],
            "network": ("channel", network),
            "subject": ("trial", np.repeat([f"sub-{n + 1:02}" for n in range(subjects)], segments)),
        },
        {"simulated": 1},
    )
    if features:
        inputs = np.tile(stimulus[:, _BURN_IN:], (subjects, 1, 1)).astype(np.float32)
        recording["inputs"] = ("trial", "time", "input"), inputs
        recording.coords["segment"] = "trial", np.tile(np.arange(1, segments + 1), subjects)
    return recording


def _simulate_band_passed_noise() -> xr.Dataset:
    from scipy.signal import butter, sosfiltfilt

    recording = planted(subjects=8, steps=200, parcels=20).drop_vars("planted")
    noise = np.random.default_rng(0).standard_normal(recording["signal"].shape)
    recording["signal"].values[:] = sosfiltfilt(
        butter(2, (0.01, 0.08), "bandpass", fs=1 / _TR, output="sos"), noise, axis=1
    )
    return recording


_CREDIT = "Simulated by the workbench."
EXAMPLES = {
    "planted-pairs": Example(
        "fMRI with planted pairs",
        _CREDIT,
        lambda: planted(subjects=15, steps=160, parcels=40, rank=3, features=3, segments=5),
        True,
        {"pairs": {"ablation": True, "epochs": 3}},
    ),
    "band-passed-noise": Example("Band-passed white noise", _CREDIT, _simulate_band_passed_noise, True),
}
