"""Import the readers that are optional dependencies."""

from importlib import import_module
from types import ModuleType

from workbench.core.errors import WorkbenchError

_EXTRA_BY_MODULE = {"mne": "eeg", "edfio": "eeg", "sleap_io": "pose", "matio": "matlab"}


def import_extra(module: str, source: str) -> ModuleType:
    """Return `module`, or raise an error that names the extra that installs it."""
    try:
        return import_module(module)
    except ImportError as error:
        raise WorkbenchError(
            f"reading {source} needs {module}, which failed to import ({error}); install the extra "
            f"neuro-workbench[{_EXTRA_BY_MODULE[module]}]"
        ) from error
