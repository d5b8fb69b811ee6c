"""The BCI rule as a plain eager torch loop: the baseline, and the tests' reference implementation."""

import torch


def train(s, initial, context, noise, perturbations, forward_eta=None, vectorizer_eta=None):
    """Success by day, and the final W, A, P and P_bias. The draws are tensors, (day, episode, step, ·).

    Rates shaped (run, 1, 1) train a batch of runs at once.
    """
    runs = () if forward_eta is None else (len(forward_eta),)
    forward_eta = s.forward_eta if forward_eta is None else forward_eta
    vectorizer_eta = s.vectorizer_eta if vectorizer_eta is None else vectorizer_eta
    W, A, coupling = (torch.tensor(values) for values in initial)
    role = W.new_tensor([1 / s.n_plus] * s.n_plus + [-1 / s.n_minus] * s.n_minus + [0] * s.n_background)[
        :, None
    ]
    P = bias = W.new_zeros(1, s.cell_count)
    step_count, success = 0, []
    for day in range(s.days):
        soma = W.new_zeros(*runs, s.episodes_per_day, s.cell_count)
        active, previous_error = torch.ones(*runs, s.episodes_per_day, 1, dtype=torch.bool), None
        for t in range(s.steps_per_episode):
            x = context[day, :, t]
            weights = active.to(W.dtype) / active.sum(-2, keepdim=True).clamp(min=1)
            b = torch.tanh(x @ W.mT + s.inertia * soma + noise[day, :, t])
            f = e = s.target - b @ role
            v = previous_error.abs() - e.abs() if t else torch.zeros_like(e)
            if s.feedback == "error_velocity":
                f = torch.cat([e, v], -1)
            delta = coupling * b - P * b - bias
            r = (delta + f @ A.mT) * active
            soma = torch.where(active, (b + s.control_gain * s.kappa * r).clamp(-1, 1), soma)
            cursor = soma @ role
            W = W + forward_eta * s.plasticity_gain * ((weights * r * (1 - b**2)).mT @ x)
            if s.learn_vectorizer and step_count % s.perturb_every == 0:
                xi, sigma = perturbations[day, :, t], s.perturb_sigma
                up, down = (0.5 * (s.target - (b + sign * sigma * xi) @ role) ** 2 for sign in (1, -1))
                q = -xi * (up - down) / (2 * sigma)
                if s.velocity_weight:
                    q = q + s.velocity_weight * v * (xi @ role) * xi
                A = A + vectorizer_eta * ((weights * (q - r)).mT @ f)
            if s.learn_predictor:
                mean_delta, centred = weights.mT @ delta, b - weights.mT @ b
                covariance, variance = weights.mT @ ((delta - mean_delta) * centred), weights.mT @ centred**2
                P, bias = (
                    P + s.predictor_eta * covariance / (variance + 1e-6),
                    bias + s.predictor_eta * mean_delta,
                )
            active, previous_error, step_count = (
                active & (cursor < s.target),
                s.target - cursor,
                step_count + 1,
            )
        success.append((~active).to(W.dtype).mean((-2, -1)))
    return torch.stack(success, -1), W, A, P[..., 0, :], bias[..., 0, :]


def draw_normals(s):
    """Only the normal deviates that a run needs, in float32, which torch draws fastest."""
    shape = s.days, s.episodes_per_day, s.steps_per_episode, s.context_dim - 1 + s.cell_count
    return torch.randn(shape, generator=torch.Generator().manual_seed(s.seed))


def to_tensors(draws):
    return [torch.from_numpy(a).double() for a in (draws.context, draws.noise, draws.perturbations)]
