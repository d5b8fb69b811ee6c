"""The switching models beside hmmlearn, dynamax and ssm, and their accuracy on planted data.

Times are CPU seconds. Run with one thread, as ``OMP_NUM_THREADS=1 taskset -c 0``. A peer that is not
importable is omitted; put a build of ssm on PYTHONPATH to include it.
"""

import time
import tracemalloc
from importlib.util import find_spec

import numpy as np

import workbench as wb
from benchmarks._timing import format_duration, print_table
from tests.switching.planted import (
    compute_accuracy,
    simulate_autoregression,
    simulate_hmm,
    simulate_slds,
    start_em,
)
from workbench.switching import HMM, SwitchingLDS

HMM_KINDS, STATE_COUNT, CHANNEL_COUNT = ("gaussian", "poisson", "autoregressive"), 5, 10
ROUND_SECONDS = 0.3
SEEDS = range(2000, 2010)  # no test uses these, and no default was chosen on them


def measure_cpu_seconds(calls, repeats):
    """Return each call's median CPU time over `repeats` rounds, after one to warm up.

    The calls alternate, so they share any load. In a round each repeats for `ROUND_SECONDS`, as EM would.
    """
    times = np.zeros((1 + repeats, len(calls)))
    for repeat, index in np.ndindex(times.shape):
        start, call_count = time.process_time(), 0
        while (elapsed := time.process_time() - start) < ROUND_SECONDS:
            calls[index]()
            call_count += 1
        times[repeat, index] = elapsed / call_count
    return np.median(times[1:], axis=0)


def build_hmm(kind, states, **options):
    return HMM(
        states, "poisson" if kind == "poisson" else "gaussian", int(kind == "autoregressive"), **options
    )


def prepare_iteration(model, y):
    """Return a function that runs one EM iteration from the parameters of the fitted `model`."""
    likelihood, fit = start_em(model, y)
    return lambda: model._em.run_iteration(likelihood, fit)


def prepare_hmmlearn(kind, train, test):
    """Return a function that runs one iteration, and the held-out score of the best of three fits."""
    from hmmlearn import hmm

    def flatten(y):
        return y.reshape(-1, y.shape[2]).astype(int if kind == "poisson" else float), [y.shape[1]] * len(y)

    options = {"implementation": "scaling", "n_iter": 30} | (
        {"covariance_type": "full"} if kind == "gaussian" else {}
    )
    model_class, subset = (
        hmm.PoissonHMM if kind == "poisson" else hmm.GaussianHMM,
        flatten(select_subset(train)),
    )
    fits = [model_class(STATE_COUNT, random_state=seed, **options).fit(*subset) for seed in range(3)]
    model = max(fits, key=lambda fit: fit.score(*subset))
    score, arguments = model.score(*flatten(test)) / test.size, flatten(train)
    model.set_params(n_iter=1, init_params="").monitor_.n_iter = 1
    return lambda: model.fit(*arguments), score


def prepare_dynamax(kind, train, test):
    """Return a compiled float32 iteration, and the held-out score of the best of three fits."""
    import jax
    from dynamax import hidden_markov_model as hmm

    classes = {
        "gaussian": hmm.GaussianHMM,
        "poisson": hmm.PoissonHMM,
        "autoregressive": hmm.LinearAutoregressiveHMM,
    }
    model = classes[kind](STATE_COUNT, train.shape[2])

    def prepare(y):
        y = jax.numpy.asarray(y, "float32")
        return (y[:, 1:], y[:, :-1]) if kind == "autoregressive" else (y, None)

    subset = prepare(select_subset(train))
    options = {} if kind == "poisson" else {"method": "kmeans", "emissions": subset[0]}
    starts = [model.initialize(jax.random.PRNGKey(seed), **options) for seed in range(3)]
    properties = starts[0][1]
    optimizer_state = model.initialize_m_step_state(*starts[0])

    @jax.jit
    def run_iteration(parameters, y, inputs):
        statistics, scores = jax.vmap(model.e_step, (None, 0, 0))(parameters, y, inputs)
        return model.m_step(parameters, properties, statistics, optimizer_state)[0], scores.sum()

    fits = []
    for parameters, _ in starts:
        for _ in range(30):
            parameters, objective = run_iteration(parameters, *subset)
        fits.append((np.nan_to_num(float(objective), nan=-np.inf), parameters))
    parameters, arguments, held_out = max(fits, key=lambda fit: fit[0])[1], prepare(train), prepare(test)
    score = float(run_iteration(parameters, *held_out)[1]) / held_out[0].size
    return lambda: jax.block_until_ready(run_iteration(parameters, *arguments)), score


def select_subset(y, step_count=5000):
    """Return the first steps, on which each package is fitted for the held-out score."""
    return y[: max(1, step_count // y.shape[1]), :step_count]


def compare_hmms():
    for kind in HMM_KINDS:
        y = simulate_hmm(kind, SEEDS[0], STATE_COUNT, 110_000, CHANNEL_COUNT).y
        for trial_length in (100_000, 50):
            train, test = (
                x.reshape(-1, min(len(x), trial_length), y.shape[1]) for x in np.split(y, [100_000])
            )
            model = build_hmm(kind, STATE_COUNT).fit(select_subset(train))
            packages = {"workbench": (prepare_iteration(model, train), model.score(test))}
            for name, prepare in (("hmmlearn", prepare_hmmlearn), ("dynamax", prepare_dynamax)):
                if find_spec(name) and (name, kind) != ("hmmlearn", "autoregressive"):
                    packages[name] = prepare(kind, train, test)
            times = measure_cpu_seconds([iterate for iterate, _ in packages.values()], 5)
            for (name, (_, score)), elapsed in zip(packages.items(), times, strict=True):
                shape = " × ".join(map(str, train.shape))
                yield (
                    kind,
                    shape,
                    name,
                    format_duration(elapsed),
                    f"{elapsed / times[0]:.1f}×",
                    f"{score:.5f}",
                )


def run_ssm(kind, train, test, iterations=25):
    """Return the mean time of a Laplace-EM iteration, and the held-out states and predictions."""
    import ssm

    np.random.seed(0)  # noqa: NPY002
    options = {"emission_kwargs": {"link": "log"}} if kind == "poisson" else {}
    model, dtype = (
        ssm.SLDS(train.shape[1], 3, 4, emissions=kind, **options),
        int if kind == "poisson" else float,
    )
    model.initialize(train.astype(dtype), verbose=0)
    start = time.process_time()
    model.fit(train.astype(dtype), num_iters=iterations, initialize=False, verbose=0)
    elapsed = (time.process_time() - start) / iterations
    y, mask = np.nan_to_num(test).astype(dtype), ~np.isnan(test)
    _, posterior = model.approximate_posterior(y, masks=mask, num_iters=10, verbose=0)
    latents = posterior.mean_continuous_states[0]
    linear = model.emissions.forward(latents, np.zeros((len(y), 0)), None)[:, 0]
    return elapsed, posterior.mean_discrete_states[0], np.exp(linear) if kind == "poisson" else linear


def compare_switching_lds():
    """Score by predicting a fifth of the held-out values from the rest, since the packages' bounds differ."""
    for kind in ("gaussian", "poisson"):
        y, states, _ = simulate_slds(kind, SEEDS[0], step_count=5000, infer=False)
        is_hidden = np.random.default_rng(0).random(y[3000:].shape) < 0.2
        train, test = y[:3000], np.where(is_hidden, np.nan, y[3000:])
        model = SwitchingLDS(3, kind).fit(train)
        probability, predicted = model.infer(test)["state_probability"].values, model.predict(test).values[0]
        elapsed = measure_cpu_seconds([prepare_iteration(model, train)], 5)[0]
        rows = {"workbench": (elapsed, probability, predicted)}
        if find_spec("ssm"):
            run_ssm(kind, train[:200], test[:50], iterations=1)  # compiles its numba functions
            rows["ssm"] = run_ssm(kind, train, test)
        for name, (elapsed, probability, predicted) in rows.items():
            error, accuracy = (
                np.mean((predicted - y[3000:])[is_hidden] ** 2),
                compute_accuracy(probability, states[3000:]),
            )
            yield (
                kind,
                name,
                format_duration(elapsed),
                f"{elapsed / rows['workbench'][0]:.0f}×",
                f"{error:.4f}",
                f"{accuracy:.3f}",
            )


def measure_scaling():
    for name, kind, model in (
        ("AR-HMM", "gaussian", HMM(3, lags=1)),
        ("Gaussian switching LDS", "gaussian", SwitchingLDS(3, iterations=10)),
        ("Poisson switching LDS", "poisson", SwitchingLDS(3, iterations=10)),
    ):
        y = simulate_slds(kind, 0, step_count=10_000, infer=False).y
        model.fit(y)
        for repeats in (1, 10, 100):
            run_iteration = prepare_iteration(model, np.tile(y, (repeats, 1)))
            elapsed = measure_cpu_seconds([run_iteration], 1)[0]
            tracemalloc.start()
            run_iteration()
            peak = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
            yield name, f"{repeats * len(y):,}", format_duration(elapsed), f"{peak / 1e6:.0f} MB"


def measure_recovery():
    cases = [(kind, "arhmm" if kind == "autoregressive" else "hmm", simulate_hmm) for kind in HMM_KINDS]
    for kind, model, simulate in [
        *cases,
        ("gaussian", "slds", simulate_slds),
        ("poisson", "slds", simulate_slds),
    ]:
        losses, right_count, evidence_count = np.zeros((len(SEEDS), 2)), 0, 0
        options = {"model": model, "observations": "poisson" if kind == "poisson" else "gaussian"}
        for index, seed in enumerate(SEEDS):
            y, states, true_probability = simulate(kind, seed)
            result = wb.run("switching", y, progress=False, **options)
            is_right = result.sizes["regime"] == 3
            right_count += is_right
            evidence_count += "no evidence" not in result.attrs["conclusion"]
            given_count = result if is_right else wb.run("switching", y, states=3, progress=False, **options)
            accuracies = [
                compute_accuracy(r["state_probability"].values, states) for r in (result, given_count)
            ]
            losses[index] = compute_accuracy(true_probability, states) - np.array(accuracies)
        summaries = (f"{loss:.3f}" for loss in (np.median(losses[:, 0]), *losses.max(axis=0)))
        yield model, kind, right_count, evidence_count, *summaries


def count_false_positives():
    for name, model, simulate in (
        ("AR process", "hmm", simulate_autoregression),
        ("AR process", "arhmm", simulate_autoregression),
        ("AR process in noise", "slds", lambda seed: simulate_slds("gaussian", seed, 1, 2000, infer=False).y),
        ("Poisson LDS", "slds", lambda seed: simulate_slds("poisson", seed, 1, 2000, 5, infer=False).y),
        ("constant-rate Poisson", "hmm", lambda seed: np.random.default_rng(seed).poisson(0.4, (2000, 10))),
        ("Poisson LDS", "hmm", lambda seed: simulate_slds("poisson", seed, 1, 2000, 5, infer=False).y),
        ("independent Student's t", "hmm", lambda seed: np.random.default_rng(seed).standard_t(3, (2000, 3))),
    ):
        results = (wb.run("switching", simulate(seed), model=model, progress=False) for seed in SEEDS)
        yield name, model, sum("no evidence" not in result.attrs["conclusion"] for result in results)


def run(options):
    print_table(
        ["Emissions", "Shape", "Package", "Iteration", "Ratio", "Held-out nats per value"], compare_hmms()
    )
    print_table(
        ["Observations", "Package", "Iteration", "Ratio", "Held-out MSE", "Accuracy"], compare_switching_lds()
    )
    print_table(["Model", "Steps", "Iteration", "Its peak allocation"], measure_scaling())
    header = ["Model", "Observations", "Right count of 10", "Evidence of 10", "Median accuracy loss", "Worst"]
    print_table([*header, "Worst with states=3"], measure_recovery())
    print_table(["Null", "Model", "Evidence of 10"], count_false_positives())
