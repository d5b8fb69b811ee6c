import json

import numpy as np
import param
import pytest

from workbench import WorkbenchError
from workbench.core.registry import get_studies
from workbench.core.settings import StudySettings, format_value


class Sample(StudySettings):
    presets = {"big": {"size": 9, "on": False}}  # noqa: RUF012
    preset = param.Selector(objects=["plain", "big"])
    size = param.Integer(2, bounds=(1, 10))
    rate = param.Number(0.5, bounds=(0, 1), inclusive_bounds=(False, True))
    on = param.Boolean(True)
    sizes = param.NumericTuple((1, 2))


@pytest.mark.parametrize("study", get_studies().values(), ids=list(get_studies()))
def test_settings_have_help_and_survive_text_and_json(study):
    values = study.settings().to_dict()
    assert all(parameter.doc for parameter in study.settings.get_parameters().values())
    assert study.settings(**{name: format_value(value) for name, value in values.items()}).to_dict() == values
    assert study.settings(**json.loads(json.dumps(values))).to_dict() == values


def test_given_values_win_over_a_preset():
    assert Sample(preset="big", size=np.int64(3)).get_overrides() == {"preset": "big", "size": 3, "on": False}


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"sise": 1}, "did you mean 'size'"),
        ({"size": 2.5}, "whole number"),
        ({"size": True}, "whole number"),
        ({"size": 11}, "at most 10"),
        ({"rate": 0}, "more than 0"),
        ({"rate": float("nan")}, "finite"),
        ({"on": "perhaps"}, "true or false"),
        ({"sizes": "1,2,3"}, "2 numbers"),
        ({"preset": "huge"}, "one of plain, big"),
    ],
)
def test_bad_values_are_named(values, message):
    with pytest.raises(WorkbenchError, match=message):
        Sample(**values)
