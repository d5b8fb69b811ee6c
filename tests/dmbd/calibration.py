"""Error rates of the held-out tests: python -m tests.dmbd.calibration [FIRST_SEED [CASE|sizes ...]]"""

import sys
from collections import Counter
from functools import partial

import numpy as np

from tests.dmbd.planted import LEVELS, get_signal, make_planted
from workbench.dmbd import select_sizes
from workbench.dmbd.data import RawData, to_part_recording
from workbench.dmbd.evidence import compute_blanket_gain, find_contradiction
from workbench.dmbd.held_out import evaluate_held_out
from workbench.dmbd.settings import SIGNIFICANCE_LEVEL, Settings

SHAPE = 8, 50, 12, 2
SEED_COUNT = 20


def make_white_noise(seed, shape=SHAPE):
    return np.random.default_rng(seed).standard_normal(shape)


def make_random_walks(seed, shape=SHAPE):
    return make_white_noise(seed, shape).cumsum(axis=1)


def make_noise_with_shared_gaps(seed):
    """Return independent parts with one trial-locked response, dropped frames and unequal trial lengths."""
    rng = np.random.default_rng([seed, 1])
    y = make_white_noise(seed) + np.sin(np.arange(SHAPE[1]) / 4)[:, None, None]
    y[rng.random(SHAPE[:2]) < 0.1] = np.nan
    return [trial[: rng.integers(30, 51)] for trial in y]


def make_blanket(seed, level="easy", **options):
    return get_signal(make_planted(seed, level, n_steps=50, n_nodes=12, **options))


def make_independent_blanket_parts(seed):
    """Return planted parts that each come from a different run of one system."""
    y = get_signal(make_planted(seed, "medium", n_steps=50, n_trials=8 * 12, n_nodes=1))
    return y.reshape(8, 12, 50, -1).swapaxes(1, 2)


CASES = {
    "white_noise": make_white_noise,
    "random_walks": make_random_walks,
    "random_walks_in_one_trial": partial(make_random_walks, shape=(1, 400, 12, 2)),
    "three_random_walks_in_one_trial": partial(make_random_walks, shape=(1, 400, 3, 2)),
    "shared_gaps": make_noise_with_shared_gaps,
    "independent_blanket_parts": make_independent_blanket_parts,
    **{level: partial(make_blanket, level=level) for level in LEVELS},
    "direct_dynamics": partial(make_blanket, direct_coupling=0.4),
    "direct_transitions": partial(make_blanket, direct_transitions=True),
}


def run_held_out_tests(y, **settings):
    return evaluate_held_out(
        RawData.from_recording(to_part_recording(y), None, None), Settings(device="cpu", **settings)
    )


def count_findings(case, seeds):
    counts = np.zeros(3, int)
    for seed in seeds:
        scores = run_held_out_tests(CASES[case](seed), seed=seed)
        is_contradicted = bool(find_contradiction(scores))
        if scores["coupling_p_value"] <= SIGNIFICANCE_LEVEL:
            counts += [True, is_contradicted, not is_contradicted and compute_blanket_gain(scores).low > 0]
    return "coupled {}, zeros contradicted {}, zeros predict better {}".format(*counts)


def count_selected_sizes(seeds):
    candidates = [{"latents": (count,) * 3} for count in (1, 2, 4)]
    selections = (
        select_sizes(make_blanket(seed, n_trials=16), candidates, roles=(1, 1, 1), restarts=2, seed=seed)
        for seed in seeds
    )
    return f"latents, planted as (2, 2, 2): {Counter(selection.sizes['latents'] for selection in selections)}"


if __name__ == "__main__":
    first_seed = int(sys.argv[1]) if len(sys.argv) > 1 else 100
    seeds = range(first_seed, first_seed + SEED_COUNT)
    for case in sys.argv[2:] or [*CASES, "sizes"]:
        print(
            f"{case}:",
            count_selected_sizes(seeds) if case == "sizes" else count_findings(case, seeds),
            flush=True,
        )
