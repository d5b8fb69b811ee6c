"""Execute a study's notebook with papermill, and return its output as one HTML file.

This process draws the plots of a bundled notebook: it imports their libraries while the kernel fits, or in
the app already has them. Any other notebook may show objects of its own, so its kernel draws them.
"""

from __future__ import annotations

import pickle
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jupyter_client.manager import AsyncKernelManager
from jupyter_core.utils import run_sync

from workbench.core.errors import Diverged, WorkbenchError
from workbench.core.paths import get_bundled_directory
from workbench.core.study import Study
from workbench.runs.arguments import may_need_dask, resolve_data
from workbench.runs.kernels import (
    CURRENT_ENVIRONMENT_KERNEL,
    KERNEL_SETUP_CODE,
    make_kernel_manager,
    make_socket_directory,
    probe_kernel,
)
from workbench.runs.source_hash import is_builtin
from workbench.runs.startup import initialize_numba, skip_bokeh_signatures

if TYPE_CHECKING:
    import xarray as xr
    from nbformat import NotebookNode

# In a thread, the imports also overlap papermill's own imports and its handshake with the kernel.
_PRELOAD_CODE = """\
import threading
from workbench.runs import startup
startup.reduce_garbage_collection()
if not {needs_dask}:
    startup.hide_dask()

def _import_workbench():
    import workbench.runs.api
    if {will_fit}:
        workbench.core.registry.get_study({study_name!r}).run

(_preloader := threading.Thread(target=_import_workbench)).start()"""
_FIRST_CELL = f"""{KERNEL_SETUP_CODE}
if "_preloader" in globals():
    _preloader.join()
from workbench.runs import report_kernel as _report
_report.disable_display()
"""
_REUSE_CODE = """\
import pickle
with open({path!r}, "rb") as _file:
    _result, _pinned = pickle.load(_file)
if _result is not None:
    _report.reuse_result(_result)
"""
_WRITE_CELL = """\
from workbench.runs.report_html import write_report
write_report(result, {cells!r}, Out, {path!r}, globals().get("_pinned"))"""
_PINNED_HEADING = "## The pinned result\n\nIts key figures are underlined at the top of this report."
_PINNED_CELL = "import workbench\nworkbench.view(_pinned)"


def has_bundled_notebook(study: Study) -> bool:
    return is_builtin(study) and study.tutorial == get_bundled_directory("notebooks") / f"{study.name}.ipynb"


def make_report(
    study: Study,
    data: str | None,
    read_options: dict[str, Any],
    settings: dict[str, Any],
    *,
    kernel: str = CURRENT_ENVIRONMENT_KERNEL,
    progress_bar: bool = False,
    result: xr.Dataset | None = None,
    pinned: xr.Dataset | None = None,
) -> bytes:
    """Return the HTML report of the study on `data`, computed in a fresh `kernel`.

    The notebook receives `result`, if given, instead of fitting it again. `pinned` is shown after it.
    """
    data, kernel_arguments = resolve_data(study, data, read_options), []
    draws_here = kernel == CURRENT_ENVIRONMENT_KERNEL and has_bundled_notebook(study)
    if kernel == CURRENT_ENVIRONMENT_KERNEL:
        needs_dask = not draws_here or may_need_dask(study, data, read_options)
        code = _PRELOAD_CODE.format(study_name=study.name, needs_dask=needs_dask, will_fit=result is None)
        kernel_arguments = [f"--IPKernelApp.code_to_run={KERNEL_SETUP_CODE}{code}"]
    else:
        probe_kernel(kernel, "None")  # papermill does not report why a kernel is unusable
    with make_socket_directory() as directory, _start_kernel(kernel, directory, kernel_arguments) as manager:
        input_path, output_path = (Path(directory, name).resolve() for name in ("input", "output"))
        notebook, cells = _build_notebook(study, data, read_options, settings, pinned is not None)
        first_cell, last_cell = _FIRST_CELL, _WRITE_CELL.format(cells=cells, path=str(output_path))
        if result is not None or pinned is not None:
            input_path.write_bytes(pickle.dumps((result, pinned)))
            first_cell += _REUSE_CODE.format(path=str(input_path))
        if draws_here:
            first_cell += "_report.defer_views()"
            last_cell = f"_report.save_outputs(result, Out, {str(output_path)!r})"
        _add_cells(notebook, first_cell, last_cell)
        _execute_notebook(notebook, manager, progress_bar, study if draws_here else None)
        if not draws_here:
            return output_path.read_bytes()
        run_sync(manager.provisioner.kill)()  # it exits while this process draws
        from workbench.runs.report_html import draw_report

        result, viewed_results = pickle.loads(output_path.read_bytes())
        return draw_report(result, viewed_results, cells, pinned).encode()


@contextmanager
def _start_kernel(name: str, socket_directory: str, arguments: list[str]) -> Iterator[Any]:
    """Yield the kernel's manager, and kill the kernel at the end of the block."""
    manager = make_kernel_manager(name, Path(socket_directory), AsyncKernelManager)
    try:
        run_sync(manager.start_kernel)(extra_arguments=arguments)
        yield manager
    finally:
        if manager.has_kernel:
            run_sync(manager.shutdown_kernel)(now=True)


def _build_notebook(
    study: Study, data: str | None, read_options: dict[str, Any], settings: dict[str, Any], has_pinned: bool
) -> tuple[NotebookNode, list[str | int]]:
    """Return the notebook, and each Markdown cell's source or else the cell's execution count."""
    from nbformat.v4 import new_code_cell, new_markdown_cell

    from workbench.runs.notebooks import build_notebook

    notebook = build_notebook(study, data, read_options, settings)
    notebook.cells = [cell for cell in notebook.cells if cell.source.strip()]  # empty cells are not executed
    if has_pinned:
        notebook.cells += [new_markdown_cell(_PINNED_HEADING), new_code_cell(_PINNED_CELL)]
    cells, execution_count = [], 1  # of the cell that is added first
    for cell in notebook.cells:
        execution_count += cell.cell_type == "code"
        cells.append(execution_count if cell.cell_type == "code" else cell.source)
    return notebook, cells


def _add_cells(notebook: NotebookNode, first_source: str, last_source: str) -> None:
    from nbformat.v4 import new_code_cell

    notebook.cells = [new_code_cell(first_source), *notebook.cells, new_code_cell(last_source)]


def _import_views(study: Study) -> None:
    skip_bokeh_signatures()
    import_module("workbench.runs.report_html")
    import_module("workbench.plotting.view_pane")
    if study.views and "numba" in sys.modules:  # the views run the model
        initialize_numba()


def _execute_notebook(
    notebook: NotebookNode, manager: AsyncKernelManager, progress_bar: bool, drawn_study: Study | None
) -> None:
    """Execute `notebook`, and meanwhile import the views of `drawn_study`."""
    import papermill
    from nbclient.exceptions import DeadKernelError

    try:
        with ThreadPoolExecutor(1) as pool:
            if drawn_study:
                pool.submit(_import_views, drawn_study)
            papermill.execute_notebook(notebook, None, km=manager, progress_bar=progress_bar)
    except papermill.PapermillExecutionError as error:
        if error.ename not in (WorkbenchError.__name__, Diverged.__name__):
            raise
        raise WorkbenchError(error.evalue) from None
    except DeadKernelError:
        raise WorkbenchError(
            f"the kernel {manager.kernel_name!r} died: it was killed, or ran out of memory"
        ) from None
