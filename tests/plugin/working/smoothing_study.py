"""The minimal study, with no optional hook."""

import param

import workbench as wb


class Settings(wb.StudySettings):
    window = param.Integer(5, bounds=(1, None), doc="Window length in samples.")


def run_study(recording, settings, progress):
    return recording[["signal"]].rolling(time=settings.window).mean()


STUDY = wb.Study(name="smoothing", title="Moving average", settings=Settings, run=run_study)
