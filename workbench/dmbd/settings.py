"""The settings of the DMBD model and its study."""

from typing import TYPE_CHECKING

import param

from workbench.core.errors import WorkbenchError
from workbench.core.settings import ScreenedSettings, format_value

if TYPE_CHECKING:
    import xarray as xr

MAX_ROLES, MAX_LATENTS = 256, 256
SIGNIFICANCE_LEVEL = 0.05


class Settings(ScreenedSettings):
    """The study's settings, which are also the keywords of `DMBD`."""

    runs_in_kernel = True
    uses_gpu = True
    device_check = tuple({"restarts": count, "iterations": 10, "tolerance": 0.0} for count in (2, 24))
    memory_setting = "roles"
    primary_settings = ("roles", "latents", "objects", "restarts")

    roles = param.NumericTuple(
        (2, 2, 2), doc="Roles in the environment, in each boundary and in each interior."
    )
    latents = param.NumericTuple(
        (2, 2, 2), doc="Latents of the environment, of each boundary and of each interior."
    )
    objects = param.Integer(1, bounds=(1, 60), doc="Number of objects. Some may stay empty.")
    restarts = param.Integer(8, bounds=(1, 1000), doc="Number of initialisations; the highest ELBO is kept.")
    surrogates = param.Integer(
        39,
        bounds=(0, 100_000),
        doc="Permutations in the test of coupling, at least 19. 0 skips the held-out tests.",
    )
    iterations = param.Integer(
        100, bounds=(1, 1_000_000), doc="Iteration limit of each restart, and of its search phase."
    )
    tolerance = param.Number(
        2e-5,
        bounds=(0, None),
        doc="A restart stops when an iteration gains less than this, in nats per observed value.",
    )
    starts = param.Selector(
        objects=["mixed", "free", "random"],
        doc="Initialisation: an unconstrained fit (free), random parameters (random), or both (mixed).",
    )
    dynamics_bias = param.Boolean(True, doc="Give the latents a constant drift, b.")
    emission_bias = param.Boolean(True, doc="Give each role its own mean, d.")
    latent_noise = param.Selector(
        objects=["independent", "shared"],
        doc="Process noise: diagonal (independent), or full within each class (shared).",
    )
    transitions = param.Selector(
        objects=["shared", "per_part"], doc="One matrix of role transitions, or one for each part."
    )
    noise_floor = param.Number(
        0.0,
        bounds=(0, 1),
        doc="Minimum observation noise, as a fraction of each feature's standard deviation.",
    )
    tempering = param.Number(
        1.0,
        bounds=(0, 1),
        inclusive_bounds=(False, True),
        doc="The power that the role posterior is raised to. Below 1, roles overlap more.",
    )
    learning_rate = param.Number(
        1.0,
        bounds=(0, 1),
        inclusive_bounds=(False, True),
        doc="Step size of the update of the natural parameters.",
    )
    batch = param.Integer(None, bounds=(1, None), doc="Trials in each mini-batch. By default, all of them.")
    sweeps = param.Integer(
        1, bounds=(1, 1000), doc="Updates of the roles and latents before each update of the parameters."
    )
    velocities = param.Boolean(False, doc="Add each feature's rate of change, for tracks of raw positions.")
    inputs_as = param.Selector(
        objects=["controls", "regressors", "both", "nothing"],
        doc="The recording's inputs drive the latents (controls), or every part's features (regressors).",
    )
    regressors = param.List(
        [], item_type=str, doc="Names of features to use as per-part regressors instead of observations."
    )

    def estimate_cpu_seconds(self, recording: "xr.Dataset | None") -> float:
        if recording is None:
            return 0.0
        trial_count, step_count, part_count, *features = recording["signal"].shape
        value_count = 1 + sum(features or [1]) * (1 + self.velocities)
        role_count, latent_count = (n[0] + self.objects * (n[1] + n[2]) for n in (self.roles, self.latents))
        part_seconds = 1e-10 * (role_count + 4) * (50 + role_count + value_count**2)
        step_seconds = 2.5e-10 * (latent_count + 8) ** 3 + part_count * part_seconds
        # Most restarts converge within 100 iterations, unless tolerance is 0.
        ascent_steps = min(self.iterations, 100) if self.tolerance and not self.batch else self.iterations
        search_steps = 1 if self.starts == "random" else min(self.iterations, 55) + 20
        e_step_count = self.restarts * (search_steps + self.sweeps * ascent_steps)
        if self.surrogates:
            e_step_count += 0.4 * e_step_count + 40 + self.surrogates
        batch_steps = min(trial_count, self.batch or trial_count) * step_count
        return e_step_count * (1e-3 + batch_steps * step_seconds)

    def validate(self) -> None:
        for name, minimum, maximum in (("roles", 2, MAX_ROLES), ("latents", 1, MAX_LATENTS)):
            environment, boundary, interior = sizes = getattr(self, name)
            argument = f"{name}={format_value(sizes)}"
            total = environment + self.objects * (boundary + interior)
            if min(sizes) < 0:
                raise WorkbenchError(f"{argument} has a negative size; give three counts of 0 or more")
            if not minimum <= total <= maximum:
                raise WorkbenchError(
                    f"{argument} makes {total} {name} in all with {self.objects} object(s); "
                    f"the model needs {minimum} to {maximum}"
                )
        if self.surrogates and 1 / (1 + self.surrogates) > SIGNIFICANCE_LEVEL:
            raise WorkbenchError(
                f"surrogates={self.surrogates} cannot give a p-value of {SIGNIFICANCE_LEVEL}; "
                "use at least 19, or 0 to skip the held-out tests"
            )
        if not any(self.roles[1:]):
            raise WorkbenchError(
                f"roles={format_value(self.roles)} leaves objects no roles, so no part could join one; "
                "give the boundary at least 1"
            )
