"""The studies' notebooks: the user's own copies, and copies parameterised for one result."""

import logging
from pathlib import Path
from typing import Any

import nbformat
from nbformat.v4 import new_code_cell, new_markdown_cell, new_notebook

from workbench.core.errors import WorkbenchError
from workbench.core.paths import write_atomically
from workbench.core.registry import get_studies
from workbench.core.study import Study

_PLACEHOLDER_EXAMPLE = "resting-fmri"  # lets the notebook of a study without an example run as it is
_RUN_CELL = """\
import workbench as wb

result = wb.run({name!r}, data, **read_options, **settings)
if out:
    wb.save(result, out)
print(wb.summary(result))"""
_USAGE_CELL = """\
## Use your own data

Set `data` in the first code cell to a file or an array, and `settings` to a dictionary of the settings that
`workbench run {name} --help` lists. Then run the notebook again."""

_logger = logging.getLogger(__name__)


def _format_literal(value: Any) -> str:
    if isinstance(value, dict) and value:
        return "{\n" + "".join(f"    {name!r}: {item!r},\n" for name, item in value.items()) + "}"
    return repr(value)


def _format_parameters(data: str | None, read_options: dict[str, Any], settings: dict[str, Any]) -> str:
    parameters = {"data": data, "read_options": read_options, "settings": settings, "out": None}
    return "\n".join(f"{name} = {_format_literal(value)}" for name, value in parameters.items())


def _generate_tutorial(study: Study) -> nbformat.NotebookNode:
    data = _PLACEHOLDER_EXAMPLE if not study.has_example else study.default_example
    cells = [
        new_markdown_cell(f"# {study.title}\n\n{study.question}".strip()),
        new_code_cell(_format_parameters(data, {}, {}), metadata={"tags": ["parameters"]}),
        new_code_cell(_RUN_CELL.format(name=study.name)),
        new_code_cell("wb.view(result)"),
        new_markdown_cell(_USAGE_CELL.format(name=study.name), metadata={"tags": ["tutorial"]}),
    ]
    kernelspec = {"name": "python3", "display_name": "Python 3", "language": "python"}
    return new_notebook(cells=cells, metadata={"kernelspec": kernelspec})


def _load_tutorial(study: Study) -> nbformat.NotebookNode:
    """Return the study's own notebook, or a generated one if it has none."""
    if study.tutorial is None:
        return _generate_tutorial(study)
    try:
        return nbformat.read(study.tutorial, as_version=4)
    except (OSError, ValueError) as error:
        raise WorkbenchError(f"the tutorial of the study {study.name!r} cannot be read: {error}") from None


def copy_notebooks(directory: Path) -> None:
    """Write each study's notebook to `directory`, unless a file of that name exists."""
    directory.mkdir(parents=True, exist_ok=True)
    for study in get_studies().values():
        if (path := directory / f"{study.name}.ipynb").exists():
            continue
        try:
            with write_atomically(path) as temporary_path:
                nbformat.write(_load_tutorial(study), temporary_path)
        except WorkbenchError as error:
            _logger.warning("%s", error)


def _has_tag(cell: nbformat.NotebookNode, tag: str) -> bool:
    return tag in cell.metadata.get("tags", [])


def build_notebook(
    study: Study, data: str | None, read_options: dict[str, Any], settings: dict[str, Any]
) -> nbformat.NotebookNode:
    """Return the study's notebook with these parameters, without outputs or cells tagged `tutorial`."""
    notebook = _load_tutorial(study)
    notebook.cells = [cell for cell in notebook.cells if not _has_tag(cell, "tutorial")]
    if not any(_has_tag(cell, "parameters") for cell in notebook.cells):
        raise WorkbenchError(
            f"the tutorial of the study {study.name!r} needs a cell tagged 'parameters' "
            "that sets data, read_options and settings"
        )
    for cell in notebook.cells:
        if cell.cell_type == "code":
            cell.outputs, cell.execution_count = [], None
        if _has_tag(cell, "parameters"):
            cell.source = _format_parameters(data or study.default_example, read_options, settings)
    return notebook


def write_notebook(
    study: Study, data: str | None, read_options: dict[str, Any], settings: dict[str, Any], path: Path
) -> None:
    nbformat.write(build_notebook(study, data, read_options, settings), path)
