"""Start-up tuning for the workbench's own processes. It is never applied to a user's process."""

import atexit
import gc
import sys


def reduce_garbage_collection() -> None:
    """Collect less often, and not at exit. Scanning the objects of imports costs a third of a quick run."""
    gc.set_threshold(20_000)
    atexit.register(gc.freeze)


def skip_iri_grammars() -> None:
    """Hide the module on which jsonschema, and so nbformat, spends a second. No notebook has its formats."""
    sys.modules.setdefault("rfc3987_syntax", None)  # type: ignore[arg-type]


def hide_dask() -> None:
    """Hide Dask from a process that will see no Dask array. xarray would spend half a second importing it."""
    if "xarray" not in sys.modules:
        sys.modules.setdefault("dask", None)  # type: ignore[arg-type]


def skip_bokeh_signatures() -> None:
    """Give the Bokeh models that are imported from now on no signatures for `help`, which saves 0.3 s."""
    from bokeh.model import Model

    if "__init_subclass__" in vars(Model):
        del Model.__init_subclass__


def initialize_numba() -> None:
    """Spend now the third of a second that numba needs before it loads its first compiled function."""
    from numba.core.registry import cpu_target

    cpu_target.target_context.refresh()
