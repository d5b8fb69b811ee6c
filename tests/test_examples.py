import pytest
from click.testing import CliRunner
from threadpoolctl import threadpool_limits

import workbench as wb
from workbench.commands.main import main
from workbench.core.registry import get_studies
from workbench.runs.example_cache import get_example_result
from workbench.runs.rerun import compare_results


@pytest.mark.parametrize("study", get_studies())
def test_rerun_reproduces_the_example(study, tmp_path):
    path = wb.save(get_example_result(get_studies()[study]), tmp_path / "example.nc")
    outcome = CliRunner().invoke(main, ["rerun", str(path)], catch_exceptions=False)
    assert (outcome.exit_code, outcome.stdout) == (0, "The numbers agree.\n")


@pytest.mark.parametrize(
    ("study", "data", "settings"),
    [("kalman", "reaching", {"states": 8, "iterations": 20}), ("predictive", "digits", {"epochs": 1})],
)
def test_float32_fits_do_not_depend_on_the_number_of_blas_threads(study, data, settings):
    expected = wb.run(study, data, **settings)
    with threadpool_limits(2, user_api="blas"):
        assert not compare_results(expected, wb.run(study, data, **settings))
