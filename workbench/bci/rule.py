"""One step of the learning rule, as SIMD kernels. docs/bci.md has the equations.

Cells run along the last axis of every array, padded with zeros to a multiple of VECTOR_WIDTH.
The first n rows of each workspace array belong to the n active episodes. Once the error is known, cells
are independent, so the rest of a step runs on one tile of VECTOR_WIDTH cells at a time, within the cache.
"""

import math
from typing import Any, NamedTuple, Self

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from workbench.core.compilation import jit
from workbench.inference.linalg import inline_kernel
from workbench.inference.simd import (
    VECTOR_WIDTH,
    VectorType,
    accumulate_vector,
    add,
    allocate_padded,
    axpy,
    clip,
    divide,
    load_scalar,
    load_vector,
    multiply,
    store_masked,
    store_vector,
    subtract,
    sum_vector,
    tanh,
    zero_vector,
)

ROLE, COUPLING, SLOPE, BIAS = range(4)  # the rows of `Network.cell`; the last two are P and P_bias
# The rows of `DayState.sums`. FALLING and RISING each have a SOMA and a DENDRITE row.
SOMA, DENDRITE, SOMA_SQUARED, PRODUCT, DENDRITE_SQUARED, FALLING, RISING, ACTIVITY = 0, 1, 2, 3, 4, 5, 7, 9
# The entries of `DayState.totals`.
SAMPLE_COUNT, FALL_COUNT, RISE_COUNT, COSINE, ABSOLUTE_ERROR, PREDICTOR_SQUARED_ERROR = range(6)
TRACE_NAMES = ("base_soma", "soma", "dendrite", "innovation")
# The columns of `Workspace.tile`. The first four are the TRACE_NAMES, and the last three are sums over tiles.
_B, _S, _D, _R, _TEACHING, _CURSOR, _PROJECTION, _SQUARED_NORM = range(0, 8 * VECTOR_WIDTH, VECTOR_WIDTH)

kernel = jit(error_model="numpy")
short_kernel = jit(error_model="numpy", nogil=False)  # for calls that cost less than releasing the GIL


class Rule(NamedTuple):
    """The hyperparameters of a step. A lesion is a rate of 0."""

    target: float
    inertia: float
    control: float
    forward_eta: float
    vectorizer_eta: float
    predictor_eta: float
    velocity_weight: float
    uses_velocity: bool
    perturb_every: int


class Network(NamedTuple):
    """The parameters. These field names, and those of `DayState`, are checkpoint keys."""

    W: np.ndarray  # (input, cell)
    A: np.ndarray  # (feature, cell)
    cell: np.ndarray  # (4, cell)


class DayState(NamedTuple):
    """The episodes and accumulated statistics of the current day."""

    soma: np.ndarray  # (episode, cell)
    cursor: np.ndarray  # (episode, step)
    error: np.ndarray  # (episode, step): e, before control; NaN after the episode has ended
    success_step: np.ndarray  # (episode,): -1 while the episode is active
    sums: np.ndarray  # (10, cell), over active steps after the first; ACTIVITY includes the first
    totals: np.ndarray  # (6,), over active steps and cells


class Workspace(NamedTuple):
    episode: np.ndarray  # each row's episode index
    x: np.ndarray
    f: np.ndarray  # e and v, then the gain of ξ in q
    trend: np.ndarray  # 1 in the first column if |e| fell, and in the second if it rose
    b: np.ndarray  # (tile × row, lane)
    tile: np.ndarray  # (row, column): the current tile's values, and sums over tiles

    @classmethod
    def allocate(cls, episode_count: int, input_count: int, cell_count: int) -> Self:
        row_count, tile_count = episode_count + 3, -(-cell_count // VECTOR_WIDTH)  # rows run in fours
        x, f, trend = (np.zeros((row_count, width)) for width in (input_count, 3, 2))
        # An odd number of cache lines in a tile's row avoids cache conflicts.
        b, tile = (
            allocate_padded(tile_count * row_count, VECTOR_WIDTH),
            allocate_padded(row_count, 9 * VECTOR_WIDTH),
        )
        return cls(np.zeros(row_count, np.int64), x, f, trend, b, tile)


@inline_kernel
def _reset_day(day: DayState) -> None:
    day.soma.fill(0)
    day.cursor.fill(0)
    day.error.fill(np.nan)
    day.success_step.fill(-1)
    day.sums.fill(0)
    day.totals.fill(0)


@intrinsic
def _load_signs(_typing: Any, signs: Any, row: Any, column: Any) -> Any:
    """Return a vector of the int8 matrix `signs` as float64, without bounds checks."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        matrix = context.make_array(signs)(context, builder, args[0])
        address = cgutils.get_item_pointer(context, builder, signs, matrix, args[1:])
        pointer = builder.bitcast(address, ir.VectorType(ir.IntType(8), VECTOR_WIDTH).as_pointer())
        return builder.sitofp(builder.load(pointer, align=1), context.get_value_type(signature.return_type))

    return VectorType("Float64Vector")(signs, types.intp, types.intp), emit


@inline_kernel
def _accumulate_four(sums: Any, matrix: np.ndarray, rows: Any, column: int, vector: Any) -> Any:
    """Return sums[j] + matrix[rows[j], column] `vector`, for each j."""
    return (
        axpy(load_scalar(matrix, rows[0], column), vector, sums[0]),
        axpy(load_scalar(matrix, rows[1], column), vector, sums[1]),
        axpy(load_scalar(matrix, rows[2], column), vector, sums[2]),
        axpy(load_scalar(matrix, rows[3], column), vector, sums[3]),
    )


@inline_kernel
def _load_drive(inertia: float, soma: np.ndarray, noise: np.ndarray, episode: int, c: int) -> Any:
    return axpy(inertia, load_vector(soma, episode, c), load_vector(noise, episode, c))


@inline_kernel
def _compute_somas(
    inertia: float, W: np.ndarray, soma: np.ndarray, workspace: Workspace, n: int, noise: np.ndarray
) -> None:
    """Compute b = tanh(W x + inertia s + noise)."""
    episode, x, b = workspace.episode, workspace.x, workspace.b
    for i in range(0, n, 4):
        for c in range(0, W.shape[1], VECTOR_WIDTH):
            drives = (
                _load_drive(inertia, soma, noise, episode[i], c),
                _load_drive(inertia, soma, noise, episode[i + 1], c),
                _load_drive(inertia, soma, noise, episode[i + 2], c),
                _load_drive(inertia, soma, noise, episode[i + 3], c),
            )
            for k in range(len(W)):
                drives = _accumulate_four(drives, x, (i, i + 1, i + 2, i + 3), k, load_vector(W, k, c))
            row = c // VECTOR_WIDTH * len(x) + i
            store_vector(b, row, 0, tanh(drives[0]))
            store_vector(b, row + 1, 0, tanh(drives[1]))
            store_vector(b, row + 2, 0, tanh(drives[2]))
            store_vector(b, row + 3, 0, tanh(drives[3]))


@inline_kernel
def _compute_feedback(
    rule: Rule,
    role: np.ndarray,
    day: DayState,
    workspace: Workspace,
    n: int,
    t: int,
    perturbations: np.ndarray,
) -> None:
    """Compute the error e, its velocity v, and the gain in q = (e + velocity_weight v) (role·ξ) ξ."""
    f = workspace.f
    for i in range(n):
        episode, cursor = workspace.episode[i], 0.0
        displacement = 0.0  # of the cursor by ξ, which is the updates' only access to the roles
        for c in range(len(role)):
            cursor += role[c] * workspace.b[c // VECTOR_WIDTH * len(f) + i, c % VECTOR_WIDTH]
            displacement += role[c] * perturbations[episode, c]
        day.error[episode, t] = f[i, 0] = rule.target - cursor
        distance, previous_distance = abs(f[i, 0]), abs(day.error[episode, max(t - 1, 0)])
        f[i, 1] = (
            abs(rule.target - day.cursor[episode, t - 1]) - distance if t and rule.uses_velocity else 0.0
        )
        f[i, 2] = (f[i, 0] + rule.velocity_weight * f[i, 1]) * displacement
        workspace.trend[i, 0] = distance < previous_distance
        workspace.trend[i, 1] = distance > previous_distance
        for column in (_CURSOR, _PROJECTION, _SQUARED_NORM):
            store_vector(workspace.tile, i, column, zero_vector())


@inline_kernel
def _compute_dendrites(
    rule: Rule, network: Network, day: DayState, workspace: Workspace, n: int, c: int
) -> None:
    """Compute the dendrite, its innovation r, and the soma after control, for the tile at cell `c`."""
    cell, tile, f, first_row = network.cell, workspace.tile, workspace.f, c // VECTOR_WIDTH * len(workspace.f)
    coupling, slope, bias = (
        load_vector(cell, COUPLING, c),
        load_vector(cell, SLOPE, c),
        load_vector(cell, BIAS, c),
    )
    error_weight, velocity_weight = load_vector(network.A, 0, c), load_vector(network.A, 1, c)
    for i in range(n):
        b = load_vector(workspace.b, first_row + i, 0)
        dendrite = axpy(coupling, b, multiply(load_scalar(f, i, 0), error_weight))
        dendrite = axpy(load_scalar(f, i, 1), velocity_weight, dendrite)
        r = subtract(dendrite, axpy(slope, b, bias))
        soma = clip(axpy(rule.control, r, b), -1.0, 1.0)
        store_vector(tile, i, _B, b)
        store_vector(tile, i, _S, soma)
        store_vector(tile, i, _D, dendrite)
        store_vector(tile, i, _R, r)
        store_vector(tile, i, _TEACHING, multiply(r, subtract(1.0, multiply(b, b))))
        accumulate_vector(tile, i, _SQUARED_NORM, multiply(r, r))
        store_vector(day.soma, workspace.episode[i], c, soma)


@inline_kernel
def _update_weights(W: np.ndarray, step_size: float, workspace: Workspace, n: int, c: int) -> None:
    """Apply W += eta ⟨r (1 − b²) xᵀ⟩, four inputs at a time."""
    last = len(W) - 1
    for k in range(0, len(W), 4):
        inputs = k, min(k + 1, last), min(k + 2, last), min(k + 3, last)
        sums = zero_vector(), zero_vector(), zero_vector(), zero_vector()
        for i in range(n):
            sums = _accumulate_four(sums, workspace.x.T, inputs, i, load_vector(workspace.tile, i, _TEACHING))
        for j in range(min(4, len(W) - k)):
            accumulate_vector(W, k + j, c, multiply(step_size, sums[j]))


@inline_kernel
def _update_vectorizer(
    A: np.ndarray, step_size: float, workspace: Workspace, n: int, c: int, perturbations: np.ndarray
) -> None:
    """Apply node perturbation: A += eta ⟨(q - r) fᵀ⟩."""
    tile, f = workspace.tile, workspace.f
    error_sum = velocity_sum = zero_vector()
    for i in range(n):
        xi = _load_signs(perturbations, workspace.episode[i], c)
        signal = subtract(multiply(f[i, 2], xi), load_vector(tile, i, _R))
        error_sum, velocity_sum = axpy(f[i, 0], signal, error_sum), axpy(f[i, 1], signal, velocity_sum)
    accumulate_vector(A, 0, c, multiply(step_size, error_sum))
    accumulate_vector(A, 1, c, multiply(step_size, velocity_sum))


@inline_kernel
def _update_predictor(rate: float, cell: np.ndarray, tile: np.ndarray, n: int, c: int) -> float:
    """Update P and P_bias from the moments of b, since δ = (coupling - P) b - P_bias is affine in b.

    Return the sum of δ² before the update.
    """
    origin = load_vector(tile, 0, _B)  # shifting by a sample avoids cancellation in the variance
    offset_sum = square_sum = zero_vector()
    for i in range(n):
        offset = subtract(load_vector(tile, i, _B), origin)
        offset_sum, square_sum = add(offset_sum, offset), axpy(offset, offset, square_sum)
    mean_offset = multiply(offset_sum, 1 / n)
    variance = subtract(multiply(square_sum, 1 / n), multiply(mean_offset, mean_offset))
    slope_error = subtract(load_vector(cell, COUPLING, c), load_vector(cell, SLOPE, c))
    mean_delta = subtract(multiply(slope_error, add(origin, mean_offset)), load_vector(cell, BIAS, c))
    covariance = multiply(slope_error, variance)
    accumulate_vector(cell, SLOPE, c, multiply(rate, divide(covariance, add(variance, 1e-6))))
    accumulate_vector(cell, BIAS, c, multiply(rate, mean_delta))
    return n * sum_vector(axpy(mean_delta, mean_delta, multiply(slope_error, covariance)))


@inline_kernel
def _accumulate_statistics(sums: np.ndarray, workspace: Workspace, n: int, t: int, c: int) -> None:
    """Accumulate the sufficient statistics of each cell's regression of dendrite d on soma s.

    There are two loops, so that the sums of each fit in AVX2's registers.
    """
    tile, trend = workspace.tile, workspace.trend
    s_sum = d_sum = ss = sd = dd = s_fall = d_fall = s_rise = d_rise = zero_vector()
    for i in range(n):
        s, d = load_vector(tile, i, _S), load_vector(tile, i, _D)
        s_sum, d_sum = add(s_sum, s), add(d_sum, d)
        ss, sd, dd = axpy(s, s, ss), axpy(s, d, sd), axpy(d, d, dd)
    accumulate_vector(sums, ACTIVITY, c, s_sum)
    if not t:
        return
    for row, value in enumerate((s_sum, d_sum, ss, sd, dd)):
        accumulate_vector(sums, row, c, value)
    for i in range(n):
        s, d = load_vector(tile, i, _S), load_vector(tile, i, _D)
        s_fall, d_fall = axpy(trend[i, 0], s, s_fall), axpy(trend[i, 0], d, d_fall)
        s_rise, d_rise = axpy(trend[i, 1], s, s_rise), axpy(trend[i, 1], d, d_rise)
    for row, value in enumerate((s_fall, d_fall, s_rise, d_rise)):
        accumulate_vector(sums, FALLING + row, c, value)


@inline_kernel
def _accumulate_projections(cell: np.ndarray, tile: np.ndarray, n: int, c: int) -> None:
    role = load_vector(cell, ROLE, c)
    for i in range(n):
        accumulate_vector(tile, i, _CURSOR, multiply(role, load_vector(tile, i, _S)))
        accumulate_vector(tile, i, _PROJECTION, multiply(role, load_vector(tile, i, _R)))


@inline_kernel
def _write_traces(traces: np.ndarray, row: int, tile: np.ndarray, n: int, c: int) -> None:
    for index in range(len(traces)):
        trace = traces[index]
        for i in range(min(n, len(trace) - row)):
            store_masked(trace, row + i, c, trace.shape[1] - c, load_vector(tile, i, index * VECTOR_WIDTH))


@inline_kernel
def _finish_step(target: float, day: DayState, workspace: Workspace, n: int, t: int) -> None:
    """Move the cursors, end the episodes that reached the target, and add to the day's totals."""
    tile, totals = workspace.tile, day.totals
    for i in range(n):
        episode, e = workspace.episode[i], workspace.f[i, 0]
        day.cursor[episode, t] = sum_vector(load_vector(tile, i, _CURSOR))
        if day.cursor[episode, t] >= target:
            day.success_step[episode] = t
        norm = math.sqrt(sum_vector(load_vector(tile, i, _SQUARED_NORM)) + 1e-300)
        # The cosine is not yet divided by the norm of the roles.
        totals[COSINE] += math.copysign(1.0, e) * sum_vector(load_vector(tile, i, _PROJECTION)) / norm
        totals[FALL_COUNT] += workspace.trend[i, 0]
        totals[RISE_COUNT] += workspace.trend[i, 1]
        totals[ABSOLUTE_ERROR] += abs(e)
    totals[SAMPLE_COUNT] += n


@jit(error_model="numpy", _nrt=False)
def run_steps(
    rule: Rule,
    network: Network,
    day: DayState,
    workspace: Workspace,
    first_step: int,
    context: np.ndarray,
    noise: np.ndarray,
    perturbations: np.ndarray,
    traces: np.ndarray,
) -> None:
    """Run one step for each row of the draws, from the run's step `first_step`, all within one day.

    `traces` (TRACE_NAMES, sample, cell) receives each step's active episodes in order, until it is full.
    """
    if first_step % day.cursor.shape[1] == 0:
        _reset_day(day)
    trace_row, role = 0, network.cell[ROLE]
    while len(role) and role[-1] == 0:
        role = role[:-1]
    for step in range(len(context)):
        t, n = (first_step + step) % day.cursor.shape[1], 0
        for episode in range(len(day.success_step)):
            workspace.episode[n] = episode
            n += day.success_step[episode] < 0
            day.cursor[episode, t] = day.cursor[episode, t - 1]  # an ended episode keeps its last position
        if not n:
            continue
        for i in range(n):
            for k in range(context.shape[2]):
                workspace.x[i, k] = context[step, workspace.episode[i], k]
        _compute_somas(rule.inertia, network.W, day.soma, workspace, n, noise[step])
        _compute_feedback(rule, role, day, workspace, n, t, perturbations[step])
        is_perturbed = rule.vectorizer_eta != 0 and (first_step + step) % rule.perturb_every == 0
        for c in range(0, network.W.shape[1], VECTOR_WIDTH):
            _compute_dendrites(rule, network, day, workspace, n, c)
            if c < len(role):
                _accumulate_projections(network.cell, workspace.tile, n, c)
            if rule.forward_eta != 0:
                _update_weights(network.W, rule.forward_eta / n, workspace, n, c)
            if is_perturbed:
                _update_vectorizer(network.A, rule.vectorizer_eta / n, workspace, n, c, perturbations[step])
            squared_error = _update_predictor(rule.predictor_eta, network.cell, workspace.tile, n, c)
            day.totals[PREDICTOR_SQUARED_ERROR] += squared_error
            _accumulate_statistics(day.sums, workspace, n, t, c)
            if trace_row < traces.shape[1]:
                _write_traces(traces, trace_row, workspace.tile, n, c)
        _finish_step(rule.target, day, workspace, n, t)
        trace_row += n
