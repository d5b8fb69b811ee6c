import numpy as np

from workbench.inference.exponential import exponentiate_clipped


def test_the_exponential_matches_numpy_s_within_its_limits():
    values = np.append(np.random.default_rng(0).uniform(-720, 40, 10_000), [0, np.nan, -np.inf, np.inf])
    expected = np.exp(np.clip(values, -700, 30))
    exponentiate_clipped(values, 30.0)
    np.testing.assert_allclose(values, expected, rtol=1e-13)
