"""A memory estimate, to reject a fit that is too large before it starts."""

import psutil

from workbench.core.errors import WorkbenchError
from workbench.core.settings import format_value
from workbench.core.threads import get_thread_count
from workbench.dmbd.batching import CPU_BATCH_VALUES
from workbench.dmbd.chain_lanes import is_faster_in_lanes
from workbench.dmbd.e_step import MIN_TILE_WIDTH
from workbench.dmbd.settings import Settings
from workbench.dmbd.structure import Structure
from workbench.inference.simd import VECTOR_WIDTH


def estimate_memory_bytes(
    shape: tuple[int, ...], regressor_count: int, structure: Structure, settings: Settings
) -> int:
    """Return the size of the largest arrays of a fit to a signal of `shape`, and of its result."""
    trial_count, step_count, part_count, feature_count = map(int, shape)
    (role_count, n) = structure.emission_mask.shape
    value_count = feature_count + regressor_count + 1
    restarts = settings.restarts
    matrix_count = part_count if settings.transitions == "per_part" else 1
    bytes_per_part = (
        8 * (value_count + 2 * feature_count) + restarts + 4 * (role_count + 2 * structure.class_count)
    )
    bytes_per_step = (
        4 * (restarts + 2 * min(restarts, get_thread_count())) * n * (n + 3) + 24 * role_count * feature_count
    )
    tile_values = (
        min(part_count, MIN_TILE_WIDTH) * (4 * role_count + value_count)
        + (3 + part_count // MIN_TILE_WIDTH) * value_count * role_count
    )
    batch_trials = min(trial_count, VECTOR_WIDTH) if is_faster_in_lanes(VECTOR_WIDTH, step_count, n) else 1
    bytes_per_thread = 8 * (
        batch_trials * step_count * (8 * (n + 2) ** 2 + tile_values) + 16 * CPU_BATCH_VALUES
    )
    statistics_bytes = (
        8
        * role_count
        * (matrix_count * role_count + (n + value_count) ** 2)
        * (restarts + 8 * get_thread_count())
    )
    return (
        trial_count * step_count * (part_count * bytes_per_part + bytes_per_step)
        + get_thread_count() * bytes_per_thread
        + statistics_bytes
    )


def validate_memory(
    shape: tuple[int, ...], regressor_count: int, structure: Structure, settings: Settings
) -> None:
    required = estimate_memory_bytes(shape, regressor_count, structure, settings)
    available = psutil.virtual_memory().available
    if required > available:
        raise WorkbenchError(
            f"roles={format_value(settings.roles)}, latents={format_value(settings.latents)}, "
            f"objects={settings.objects} and restarts={settings.restarts} need about "
            f"{required / 1e9:,.1f} GB for a signal of shape {shape}, but {available / 1e9:,.1f} GB is free; "
            "lower them, or select fewer parts or steps"
        )
