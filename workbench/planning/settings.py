"""The settings of the planning study."""

import param

from workbench.core.errors import WorkbenchError
from workbench.core.settings import ScreenedSettings, format_value


class Settings(ScreenedSettings):
    primary_settings = ("goal", "horizon", "bounds", "action_cost", "candidates")

    goal = param.List(None, item_type=float, doc="The target of each steered channel, in its own units.")
    horizon = param.Integer(20, bounds=(1, 1000), softbounds=(1, 60), doc="How many steps to plan.")
    bounds = param.List(
        None,
        item_type=float,
        doc="The lowest and highest action, such as -1,1, or such a pair for each input in turn. "
        "By default, the range that each input had.",
    )
    action_cost = param.Number(
        0.01,
        bounds=(0, None),
        softbounds=(0, 2),
        step=0.01,
        doc="The weight of squared actions in the cost, which does not depend on the data's units.",
    )
    candidates = param.Integer(
        10, bounds=(1, 1_000_000), softbounds=(1, 200), doc="Random actions that shooting tries at each step."
    )
    steer = param.List(
        None, item_type=str, doc="The names of the channels to steer. By default, the first two."
    )
    states = param.Integer(
        None,
        bounds=(1, 64),
        doc="States of the model fitted to a recording. By default, held-out likelihood selects them.",
    )

    def validate(self) -> None:
        if self.bounds is None:
            return
        if not self.bounds or len(self.bounds) % 2:
            raise WorkbenchError(
                f"bounds={format_value(self.bounds)} must be two numbers, such as -1,1, or two for each input"
            )
        if any(low > high for low, high in zip(self.bounds[::2], self.bounds[1::2], strict=True)):
            raise WorkbenchError(
                f"bounds={format_value(self.bounds)} are reversed; give the lower bound first"
            )
