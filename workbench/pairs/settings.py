"""The settings of the pairs study, and the names of its models."""

from typing import TYPE_CHECKING, Any, ClassVar

import param

from workbench.core.errors import WorkbenchError
from workbench.core.settings import ScreenedSettings

if TYPE_CHECKING:
    import xarray as xr

TASKS = ("forecast", "masked", "stimulus")
GROUPINGS = ("dataset", "site", "subject", "segment")  # coarsest first
MNI_COORDINATES = ("mni_x", "mni_y", "mni_z")  # optional channel coordinates, in mm

_COMPONENTS = ("use_pair_state", "use_stimulus", "use_uncertainty", "use_pair_uncertainty", "refine")
# Each ablation level enables a prefix of _COMPONENTS.
ABLATION_LEVELS = {
    name: {component: index < count for index, component in enumerate(_COMPONENTS)}
    for name, count in (("pair", 1), ("pair_stimulus", 2), ("pair_uncertainty", 4))
}
MODEL, NO_PAIR, LINEAR_MODEL = "pair_operator", "no_pair", "pair_linear"
ABLATION_SEQUENCE = (NO_PAIR, *ABLATION_LEVELS, MODEL)
ABLATIONS = (NO_PAIR, LINEAR_MODEL, *ABLATION_LEVELS)
ADAPTIVE_VAR, LONG_AR = "adaptive_var", "long_ar"
SHARED_LATENT, TRIBE, BRAINVISTA = "shared_latent_approx", "tribe_style_approx", "brainvista_style_approx"
_MAX_COLUMNS = 4096  # of parcels × lags, which bounds the linear algebra


def limit_lag_count(requested: int, parcels: int) -> int:
    return max(1, min(requested, _MAX_COLUMNS // parcels))


class Settings(ScreenedSettings):
    runs_in_kernel = uses_gpu = True
    device_check = (
        {"preset": "debug", "rollout_steps": 1},
        {"width": 32, "batch_size": 8, "ablation": False},
    )
    memory_setting = "window"
    primary_settings = ("preset", "tasks", "pair_rank", "temporal")
    presets: ClassVar[dict[str, dict[str, Any]]] = {
        "full": {},
        "debug": {"epochs": 1, "width": 4, "lags": 2, "ablation": False},
        "no-pair": {"use_pair_state": False, "ablation": False},
        **{
            name.replace("_", "-"): components | {"ablation": False}
            for name, components in ABLATION_LEVELS.items()
        },
        "ablation": {"ablation": True},
    }

    preset = param.Selector(
        objects=list(presets), doc="The whole model, a quick check, one ablation level, or all of them."
    )
    tasks = param.ListSelector(
        ["forecast"],
        objects=list(TASKS),
        doc="Predict the future, hidden parcels, or fMRI from the stimulus.",
    )
    horizons = param.List([1, 2, 4], item_type=int, doc="How many steps ahead to forecast.")
    rollout_steps = param.Integer(8, bounds=(1, 64), doc="How long forecasts are fed back into the model.")
    hold_out = param.ListSelector(
        ["subject", "segment"],
        objects=list(GROUPINGS),
        doc="What the split keeps apart, where it is labelled. With none, later time is held out.",
    )
    ablation = param.Boolean(False, doc="Also train the ablation levels between no_pair and the whole model.")

    use_pair_state = param.Boolean(True, doc="Let parcels inform each other. Off is the ablation.")
    pair_rank = param.Integer(
        None, bounds=(1, 2000), doc="The width of the pair factors. By default, validation chooses it."
    )
    pair_top_k = param.Integer(None, bounds=(1, None), doc="Keep only this many sources in each factor.")
    network_blocks = param.Boolean(False, doc="Learn a gate on each factor for each labelled network.")
    temporal = param.Selector(objects=["ssm", "gru", "transformer"], doc="The causal path through time.")
    width = param.Integer(8, bounds=(2, 256), doc="The width of each parcel's state.")
    lags = param.Integer(4, bounds=(1, 8), doc="The most past steps that the linear paths see.")
    refine = param.Boolean(True, doc="Add the refinement layer before the task's head.")
    use_uncertainty = param.Boolean(True, doc="Predict a variance for every parcel and time.")
    use_pair_uncertainty = param.Boolean(True, doc="Keep an uncertainty for each pair.")
    pair_confidence_max_parcels = param.Integer(
        256, bounds=(0, None), doc="Above this many parcels, store the map as its factors alone."
    )
    false_discovery_rate = param.Number(
        0.05, bounds=(0, 0.5), inclusive_bounds=(False, True), doc="The rate at which pairs are significant."
    )

    use_stimulus = param.Boolean(True, doc="Let the recording's inputs inform forecasts.")
    stimulus_lag_steps = param.Integer(
        1, bounds=(1, 64), doc="The newest stimulus that is visible lies this far before the predicted step."
    )
    include_current_stimulus = param.Boolean(False, doc="Also show the stimulus at the predicted step.")
    hrf_lag_steps = param.Integer(
        2, bounds=(0, 15), doc="How long after the newest visible stimulus the response is expected to peak."
    )
    stimulus_shift = param.Integer(
        0, bounds=(0, None), doc="A control: rotate each trial's stimulus by this many steps."
    )
    stimulus_provenance = param.String(
        "", doc="A JSON file that says where each set of stimulus features came from."
    )
    require_real_stimulus = param.Boolean(
        False, doc="Refuse to train on stimulus features that are unverified."
    )

    epochs = param.Integer(4, bounds=(0, None), doc="Passes through the training data.")
    batch_size = param.Integer(
        None,
        bounds=(1, 1024),
        doc="Windows in one step over all devices, each of which gets one or more. By default, 1 unless they "
        "are small.",
    )
    window = param.Integer(512, bounds=(20, 1024), doc="The most time steps in one training window.")
    learning_rate = param.Number(
        0.03, bounds=(0, None), inclusive_bounds=(False, True), doc="AdamW's peak rate."
    )
    max_grad_norm = param.Number(
        1.0, bounds=(0, None), inclusive_bounds=(False, True), doc="Gradient clipping."
    )
    bf16 = param.Boolean(False, doc="Train in bfloat16 where that is safe.")

    def get_architecture(self) -> dict[str, Any]:
        """Return the settings that are passed unchanged to `PairNetwork`."""
        names = {"width", "temporal", "pair_top_k", "hrf_lag_steps", "seed", *_COMPONENTS} - {"use_stimulus"}
        return {name: getattr(self, name) for name in sorted(names)}

    def get_stimulus_delay(self, task: str) -> int:
        """Return the delay, in steps, of the newest visible stimulus at a prediction's origin."""
        return (0 if self.include_current_stimulus else self.stimulus_lag_steps) - (task == "forecast")

    def estimate_cpu_seconds(self, recording: "xr.Dataset | None") -> float:
        """Assume that half of the steps train, and that the data and three surrogates are fitted in full."""
        if recording is None:
            return 0
        signal = recording["signal"]
        steps = signal.sizes["trial"] * signal.sizes["time"]
        parcels, rows = max(1, signal.size // max(1, steps)), steps / 2
        columns = parcels * limit_lag_count(self.lags, parcels)
        linear = 2e-10 * rows * columns**2 + 4e-9 * columns**3
        networks = self.epochs * rows * parcels * 1e-7 * (8 + self.width)
        baselines = self.epochs * rows * 1e-4
        return len(self.tasks) * (4 * linear + (4 + 1.5 * self.ablation) * networks + baselines)

    def uses_inputs(self) -> bool:
        return "stimulus" in self.tasks or ("forecast" in self.tasks and self.use_stimulus)

    def validate(self) -> None:
        if self.ablation and not self.use_pair_state:
            raise WorkbenchError("ablation=true includes the full model, so it needs use_pair_state=true")
        if not self.tasks:
            raise WorkbenchError(f"tasks= is empty; choose from {', '.join(TASKS)}")
        if 1 not in self.horizons or not all(1 <= h <= 8 for h in self.horizons):
            raise WorkbenchError(f"horizons={self.horizons} must include 1, and lie between 1 and 8")
