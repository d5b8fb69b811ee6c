from .closed_loop import control as control
from .planner import plan as plan
