"""The settings of the spikes study."""

import param

from workbench.core.settings import StudySettings


class Settings(StudySettings):
    memory_setting = "history"
    primary_settings = ("history", "learning_rate")

    history = param.Integer(
        8,
        bounds=(1, 1000),
        softbounds=(1, 40),
        doc="The number of past bins of every channel that the predictor uses.",
    )
    learning_rate = param.Number(
        None,
        bounds=(0, 10),
        doc="A fixed step size for the gradient update after each bin. By default, it adapts to the data.",
    )
    threshold = param.Number(0.5, bounds=(0, 1), doc="A spike is predicted above this probability.")
