from .data import add_velocities as add_velocities
from .model import DMBD as DMBD
from .selection import select_sizes as select_sizes
