"""The settings of the predictive coding study."""

from typing import TYPE_CHECKING, Any

import param

from workbench.core.errors import WorkbenchError
from workbench.core.settings import ScreenedSettings

if TYPE_CHECKING:
    import xarray as xr

MAX_LAYERS, MAX_UNITS = 16, 8192
_POSITIVE = {"bounds": (0, None), "inclusive_bounds": (False, True)}


class Settings(ScreenedSettings):
    uses_gpu = True
    device_check = ({"hidden": [256, 256], "epochs": 2}, {"hidden": [1280, 1280], "epochs": 2})
    memory_setting = "hidden"
    primary_settings = ("hidden", "epochs")

    hidden = param.List(
        None,
        item_type=int,
        label="Hidden layers",
        doc="Units in each hidden layer, from the data inwards. By default 256,256 in the classifier, "
        "64,32 in the animated generator (at most 128 each), and 32,8 for recordings.",
    )
    epochs = param.Integer(
        30, bounds=(1, 100_000), doc="Passes over the images; for a recording, rounds of 64 updates."
    )
    batch = param.Integer(64, bounds=(1, 65_536), doc="Images, or time steps of a recording, in one update.")
    learning_rate = param.Number(
        3e-3,
        **_POSITIVE,
        doc="Adam's first step size for the weights. Wide or deep classifiers scale it down.",
    )
    inference_steps = param.Integer(
        None,
        bounds=(1, 10_000),
        doc="Steps of inference before each update. By default 20; recordings solve for the fixed point.",
    )
    inference_rate = param.Number(
        None, **_POSITIVE, doc="The step size of inference. By default 0.01; for recordings it adapts."
    )
    activation = param.Selector(
        objects=["auto", "tanh", "relu", "linear"], doc="By default tanh; for recordings, linear."
    )
    gate = param.Number(
        0.0, bounds=(0, None), doc="Training drops errors under this many standard deviations."
    )
    window = param.Integer(1, bounds=(1, 100), doc="Training averages errors over this many inference steps.")
    held_out = param.Number(
        0.25,
        bounds=(0.05, 0.5),
        doc="The fraction held out for testing, unless the images have a split of their own.",
    )

    def validate(self) -> None:
        if (sizes := self.hidden) is None:
            return
        if not (0 < len(sizes) <= MAX_LAYERS and all(0 < size <= MAX_UNITS for size in sizes)):
            raise WorkbenchError(
                f"hidden={sizes} must list 1 to {MAX_LAYERS} layers of 1 to {MAX_UNITS} units"
            )

    def estimate_cpu_seconds(self, recording: "xr.Dataset | None") -> float:
        from workbench.predictive.rules import Rules, estimate_update_seconds  # it imports NumPy

        sizes = {"trial": 1797, "time": 1, "channel": 64} if recording is None else recording.sizes
        channel_count, overrides = sizes["channel"] * sizes.get("feature", 1), self.get_rule_overrides()
        if sizes["time"] == 1:
            classifier = [channel_count, *(self.hidden or [256, 256]), 10]
            fits = [
                (classifier, Rules(**overrides)),
                (classifier, Rules(inference_steps=0)),
                ([10, 32, 64, channel_count], Rules(adaptive=True)),
            ]
            update_count = (1 - self.held_out) * sizes["trial"] / self.batch
        else:
            is_exact = not overrides and self.activation in ("auto", "linear")
            rules = Rules(**overrides, adaptive=True, exact=is_exact)
            fits, update_count = [([*(self.hidden or [32, 8])[::-1], channel_count], rules)], 2 * 64
        return self.epochs * update_count * sum(estimate_update_seconds(*fit, self.batch) for fit in fits)

    def get_rule_overrides(self) -> dict[str, Any]:
        """Return the inference options that differ from their defaults."""
        names = ("inference_steps", "inference_rate", "gate", "window")
        return {name: value for name, value in self.get_overrides().items() if name in names}

    def get_training_options(self) -> dict[str, Any]:
        return {"epochs": self.epochs, "batch": self.batch, "learning_rate": self.learning_rate}
