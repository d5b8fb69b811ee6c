from .errors import WorkbenchError as WorkbenchError
from .io.loading import load as load
from .io.results import save as save
from .io.results import summary as summary
from .runs.api import run as run
from .runs.api import view as view
from .runs.sweeps import sweep as sweep
