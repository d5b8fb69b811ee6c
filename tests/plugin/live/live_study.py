"""The toy study with a live page, whose fits start in the app."""

import dataclasses
import sys

import toy_study

if fit_controller := sys.modules.get("workbench.app.fit_controller"):
    fit_controller.LONG_FIT_SECONDS = 2  # so that a test of long fits is short


class Settings(toy_study.Settings):
    runs_in_kernel = False

    def estimate_cpu_seconds(self, recording):
        return self.steps * self.pause / 2  # an underestimate


STUDY = dataclasses.replace(toy_study.STUDY, name="live", settings=Settings, live_page=True)
