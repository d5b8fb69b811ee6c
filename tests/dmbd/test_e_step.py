"""The E-step, against dense algebra and Monte Carlo estimates."""

import numpy as np
import pytest
from scipy import stats

from tests.inference.test_hmm import enumerate_paths
from workbench.core.backend import Backend
from workbench.dmbd import batching, latent_chain, parameters
from workbench.dmbd.data import RawData, Standardizers, to_part_recording
from workbench.dmbd.initialization import arrange_roles, initialize_statistics
from workbench.dmbd.problem import Fit, InferenceProblem, to_host
from workbench.dmbd.settings import Settings
from workbench.dmbd.structure import Structure
from workbench.inference.array_trees import map_arrays


def make_problem(y, u=None, r=None, **settings):
    """Return a problem, and a fit after one E-step."""
    raw = RawData.from_recording(to_part_recording(y), u, r)
    problem = InferenceProblem.from_raw(
        raw, Standardizers.fit(raw, True, True), Settings(**settings), Backend("cpu", "float64")
    )
    initial = problem.to_device(
        initialize_statistics(problem.spec, problem.data, 1.0, np.random.default_rng(0))
    )
    expected, latents = problem.run_e_step(Fit(initial, problem.make_zero_latents()), ignore_latents=True)[0]
    # A tenth of the initial statistics regularises the parameter posterior.
    return problem, Fit(initial.add_weighted(0.1, expected, 1), latents)


def compute_wishart_log_density(L, dof, inverse_scale):
    """SciPy's density loops over matrices, so it gives only the first."""
    unnormalised = (
        (dof - len(inverse_scale) - 1) * np.linalg.slogdet(L)[1] - (inverse_scale * L).sum((1, 2))
    ) / 2
    return unnormalised - unnormalised[0] + stats.wishart(dof, np.linalg.inv(inverse_scale)).logpdf(L[0])


class ParameterSamples:
    """Parameters drawn from the textbook posteriors, with log q − log prior of each draw."""

    def __init__(self, sample_count):
        self.count = sample_count
        self.rng = np.random.default_rng(1)
        self.log_density_ratio = np.zeros(sample_count)

    def sample_regression(self, gram, samples, inputs, outputs, prior):
        p, K0 = len(outputs), prior.ridge_penalty * np.eye(len(inputs))
        K, scale0 = K0 + gram[np.ix_(inputs, inputs)], (p + 1) * prior.variance * np.eye(p)
        mean = np.linalg.solve(K, gram[np.ix_(inputs, outputs)]).T
        dof, scale = p + 1 + samples, scale0 + gram[np.ix_(outputs, outputs)] - mean @ K @ mean.T
        L = stats.wishart(dof, np.linalg.inv(scale)).rvs(self.count, self.rng).reshape(-1, p, p)
        white = self.rng.standard_normal((self.count, *mean.shape))
        M = mean + np.linalg.cholesky(np.linalg.inv(L)) @ white @ np.linalg.cholesky(np.linalg.inv(K)).T
        self.log_density_ratio += compute_wishart_log_density(L, dof, scale)
        self.log_density_ratio -= compute_wishart_log_density(L, p + 1, scale0)
        self.log_density_ratio += p * np.log(np.linalg.det(K) / np.linalg.det(K0)) / 2
        self.log_density_ratio += ((M * (L @ M @ K0)).sum((1, 2)) - (white**2).sum((1, 2))) / 2

        def log_density(terms):
            error = terms[:, outputs] - np.einsum("soi,si->so", M, terms[:, inputs])
            return (np.linalg.slogdet(L / (2 * np.pi))[1] - np.einsum("so,sop,sp->s", error, L, error)) / 2

        return log_density

    def sample_log_dirichlet(self, counts, prior):
        allowed, log = prior > 0, np.full((self.count, len(prior)), -np.inf)
        p = self.rng.dirichlet((counts + prior)[allowed], self.count)
        self.log_density_ratio += stats.dirichlet((counts + prior)[allowed]).logpdf(p.T) - stats.dirichlet(
            prior[allowed]
        ).logpdf(p.T)
        log[:, allowed] = np.log(p)
        return log


@pytest.mark.parametrize(("latent_noise", "tempering"), [("independent", 1.0), ("shared", 0.4)])
def test_e_step_matches_dense_algebra_and_elbo_matches_monte_carlo(latent_noise, tempering):
    rng, step_count, n, sample_count = np.random.default_rng(0), 3, 4, 3000
    y = rng.standard_normal((1, step_count, 2, 2))
    y[0, 1, 0, 1] = np.nan
    sizes = {"roles": (1, 1, 1), "latents": (2, 1, 1), "latent_noise": latent_noise, "tempering": tempering}
    problem, fit = make_problem(y, rng.random((1, step_count, 1)), rng.random((1, step_count, 2, 1)), **sizes)
    spec, v, u = problem.spec, problem.data.values[0], problem.data.controls[0]
    statistics, previous_latents = to_host(fit)
    posterior, missing_index = spec.compute_posterior(statistics), (1, 0)
    (actual, latents), elbo = map(to_host, problem.run_e_step(fit))

    # q(roles) by enumeration, and q(the missing feature | role) by completing the square.
    G, (i, j) = posterior.emission.to_quadratic_form(), spec.latent_pairs
    second = np.zeros((step_count, n, n))
    second[:, i, j] = second[:, j, i] = previous_latents.products[0]
    s = np.concatenate([np.repeat(previous_latents.mean[0, :, None], 2, 1), v], 2)[:, :, None].repeat(3, 2)
    missing_variance = 1 / G[:, -1, -1]
    s[missing_index][:, -1] = -(G[:, -1] * s[missing_index]).sum(1) * missing_variance
    outer = s[..., None] * s[..., None, :]
    outer[..., :n, :n] = second[:, None, None]
    log_likelihood = posterior.emission.log_normaliser - (G * outer).sum((3, 4)) / 2
    log_likelihood[missing_index] += np.log(2 * np.pi * missing_variance) / 2
    log_chain = (
        tempering * posterior.initial_roles.expected_log,
        tempering * posterior.transitions.expected_log[0],
    )
    chains = [enumerate_paths(tempering * log_likelihood[:, part], *log_chain)[:2] for part in range(2)]
    probability = np.stack([np.einsum("p,ptk->tk", weight, np.eye(3)[paths]) for paths, weight in chains], 1)

    # q(x) by one dense solve.
    J, h = np.zeros((step_count * n, step_count * n)), np.zeros(step_count * n)
    dynamics_form = posterior.dynamics.to_quadratic_form()
    initial_form = posterior.initial_state.to_quadratic_form()
    J[:n, :n], h[:n], x_terms = initial_form[1:, 1:], -initial_form[1:, 0], np.r_[:n, -n:0]
    for t in range(step_count):
        now, pair = slice(t * n, t * n + n), slice(t * n, t * n + 2 * n)
        J[now, now] += np.einsum("pk,kij->ij", probability[t], G[:, :n, :n])
        h[now] -= np.einsum("pk,kiv,pkv->i", probability[t], G[:, :n, n:], s[t, ..., n:])
        if t < step_count - 1:
            J[pair, pair] += dynamics_form[np.ix_(x_terms, x_terms)]
            h[pair] -= dynamics_form[x_terms, n:-n] @ u[t]
    cov = np.linalg.inv(J)
    mean = cov @ h
    np.testing.assert_allclose(latents.mean.ravel(), mean, atol=1e-10)
    moments = cov + np.outer(mean, mean)
    lagged = sum(moments[t * n : t * n + 2 * n, t * n : t * n + 2 * n] for t in range(step_count - 1))
    np.testing.assert_allclose(actual.dynamics[np.ix_(x_terms, x_terms)], lagged, atol=1e-10)
    values = s[..., n:, None] * s[..., None, n:]
    values[missing_index][:, -1, -1] += missing_variance
    np.testing.assert_allclose(
        actual.emission[:, n:, n:], np.einsum("tpk,tpkij->kij", probability, values), atol=1e-10
    )

    # The ELBO as the mean of log p − log q over draws of everything.
    draws, structure, sample_indices = ParameterSamples(sample_count), spec.structure, np.arange(sample_count)
    x = rng.multivariate_normal(mean, cov, sample_count)
    total, x = -stats.multivariate_normal(mean, cov).logpdf(x), x.reshape(sample_count, step_count, n)
    start = draws.sample_regression(
        statistics.initial_state,
        statistics.initial_state[0, 0],
        [0],
        np.arange(n) + 1,
        parameters.INITIAL_STATE_PRIOR,
    )
    total += start(np.c_[np.ones(sample_count), x[:, 0]])
    for rows in [[0, 1], [2], [3]] if latent_noise == "shared" else [[0], [1], [2], [3]]:
        inputs = [*np.flatnonzero(structure.dynamics_mask[rows[0]]), n, n + 1]
        gram = statistics.dynamics
        density = draws.sample_regression(
            gram, gram[n + 1, n + 1], inputs, np.add(rows, n + 2), parameters.DYNAMICS_PRIOR
        )
        total += sum(
            density(np.c_[x[:, t], np.tile(u[t], (sample_count, 1)), x[:, t + 1]])
            for t in range(step_count - 1)
        )
    emissions = [
        draws.sample_regression(
            gram,
            gram[n + 1, n + 1],
            [*np.flatnonzero(reads), n, n + 1],
            [n + 2, n + 3],
            parameters.EMISSION_PRIOR,
        )
        for gram, reads in zip(statistics.emission, structure.emission_mask, strict=True)
    ]
    log_initial = draws.sample_log_dirichlet(
        statistics.initial_roles, np.full(3, parameters.INITIAL_ROLE_PRIOR)
    )
    prior = np.where(np.eye(3), parameters.STAY_PRIOR, parameters.SWITCH_PRIOR * structure.transition_mask)
    log_P = np.stack(
        [draws.sample_log_dirichlet(*row) for row in zip(statistics.transitions[0], prior, strict=True)], 1
    )
    for part, (paths, weight) in enumerate(chains):
        chosen = rng.choice(len(paths), sample_count, p=weight)
        role = paths[chosen]
        total += log_initial[sample_indices, role[:, 0]] + log_P[
            sample_indices[:, None], role[:, :-1], role[:, 1:]
        ].sum(1)
        total -= np.log(weight[chosen])
        for t in range(step_count):
            terms = np.c_[x[:, t], s[t, part, role[:, t], n:]]
            if (t, part) == missing_index:
                conditional = stats.norm(terms[:, -1].copy(), np.sqrt(missing_variance[role[:, t]]))
                terms[:, -1] = conditional.rvs(random_state=rng)
                total -= conditional.logpdf(terms[:, -1])
            total += np.choose(role[:, t], [density(terms) for density in emissions])
    total += problem.data.log_jacobian - draws.log_density_ratio
    error = total.std() / np.sqrt(sample_count)
    assert error < 0.2
    assert elbo == pytest.approx(total.mean(), abs=4 * error)


def make_problem_with_missing_data(**settings):
    rng = np.random.default_rng(0)
    trials = [
        np.where(rng.random((n, 40, 3)) < 0.2, np.nan, rng.standard_normal((n, 40, 3)))
        for n in (9, 20, 1, 14)
    ]
    return make_problem(trials, **settings)


def assert_close(actual, expected):
    map_arrays(lambda *arrays: np.testing.assert_allclose(*arrays, 1e-11, 1e-8), actual, expected)


@pytest.mark.parametrize("transitions", ["shared", "per_part"])
def test_result_is_independent_of_the_batches_of_models_trials_and_parts(transitions, monkeypatch):
    problem, fit = make_problem_with_missing_data(transitions=transitions)
    fits = [fit, problem.run_e_step(fit)[0]]
    batch_outputs = problem.run_e_step(batching.concatenate_models(fits))
    monkeypatch.setattr(batching, "CPU_BATCH_VALUES", 1)
    for index, fit in enumerate(fits):
        for actual, expected in zip(problem.run_e_step(fit), batch_outputs, strict=True):
            assert_close(actual, batching.select_model(expected, index))


def test_arrange_roles_recovers_the_tree():
    rng, allowed = np.random.default_rng(0), Structure.from_counts((2, 2, 2), (1, 1, 1), 3).transition_mask
    shuffle, counts = rng.permutation(14), allowed * rng.uniform(5, 10, allowed.shape)
    links = (counts + counts.T)[np.ix_(shuffle, shuffle)]
    order = arrange_roles(links[None], 1.0 - allowed[None], rng)
    assert not links[np.ix_(order, order)][~allowed].any()


def test_without_environment_roles_parts_move_between_boundaries_only():
    structure = Structure.from_counts((0, 1, 1), (1, 1, 1), 2)
    assert structure.transition_mask.astype(int).tolist() == [
        [1, 1, 1, 0],
        [1, 1, 0, 0],
        [1, 0, 1, 1],
        [0, 0, 1, 1],
    ]
    assert not structure.dynamics_mask[1, 3]


@pytest.mark.parametrize(("trial_count", "n"), [(1, 1), (5, 4), (11, 7)])
def test_chains_in_lanes_match_the_general_solver(trial_count, n, monkeypatch):
    rng, pairs = np.random.default_rng(n), np.array(np.triu_indices(n))[:, : 2 * n]
    is_valid = np.arange(30) < rng.choice([0, 1, 2, 17, 30], (2, trial_count, 1))
    blocks = 0.1 * rng.standard_normal((2, 4, n, n))
    blocks[:, :3] = blocks[:, :3] @ blocks[:, :3].mT + 3 * np.eye(n)
    J, shift = (is_valid[..., None] * rng.random((2, trial_count, 30, size)) for size in (pairs.shape[1], n))
    arguments = 1e6 * blocks, 1e5 * J, pairs, 1e6 * shift, is_valid  # the determinant exceeds float64's range
    actual = latent_chain.solve_chains(*arguments)
    monkeypatch.setattr(latent_chain, "is_faster_in_lanes", lambda *_: False)
    np.testing.assert_allclose(actual.variance, (expected := latent_chain.solve_chains(*arguments)).variance)
    assert_close(actual, expected)
