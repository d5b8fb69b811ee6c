"""The installed studies, found through the entry-point group `workbench.studies`."""

import logging
from functools import cache
from importlib.metadata import EntryPoint, entry_points

from workbench.core.errors import WorkbenchError, make_choice_error
from workbench.core.study import Study

ENTRY_POINT_GROUP = "workbench.studies"

_logger = logging.getLogger(__name__)
_in_process_studies: dict[str, Study] = {}  # passed as objects in this process


@cache
def _find_entry_points() -> dict[str, EntryPoint]:
    """Return the entry points by name. A plugin cannot replace a built-in study."""
    ordered = sorted(entry_points(group=ENTRY_POINT_GROUP), key=lambda e: e.module.startswith("workbench."))
    return {entry_point.name: entry_point for entry_point in ordered}


def _load_study(entry_point: EntryPoint) -> Study:
    prefix = f"the study {entry_point.name!r} ({entry_point.value})"
    try:
        study = entry_point.load()
        if isinstance(study, Study) and not entry_point.module.startswith("workbench."):
            _ = study.examples  # resolve now, so that an import error omits only this plugin
    except (Exception, SystemExit) as error:
        raise WorkbenchError(f"{prefix} failed to import: {error!r}") from error
    if not isinstance(study, Study) or study.name != entry_point.name:
        raise WorkbenchError(f"{prefix} is {study!r}; it must be a wb.Study with name={entry_point.name!r}")
    return study


@cache
def get_studies() -> dict[str, Study]:
    """Return the installed studies by name, in menu order. One that fails to import is logged and omitted."""
    studies = []
    for entry_point in _find_entry_points().values():
        try:
            studies.append(_load_study(entry_point))
        except WorkbenchError as error:
            _logger.warning("%s", error)
    return {study.name: study for study in sorted(studies, key=lambda study: (study.menu_index, study.name))}


def is_installed(name: str) -> bool:
    """Return whether another process, such as a kernel, can find the study by `name`."""
    return name in _find_entry_points()


def has_study(name: str) -> bool:
    return is_installed(name) or name in _in_process_studies


def get_study(study: str | Study) -> Study:
    """Return the study with this name. An uninstalled `Study` is remembered, so that its results find it."""
    if isinstance(study, Study):
        if not is_installed(study.name):
            _in_process_studies[study.name] = study
        elif study is not get_study(study.name):
            raise WorkbenchError(f"name={study.name!r} belongs to an installed study; choose another name")
        return study
    if is_installed(study):
        return _load_study(_find_entry_points()[study])
    if study in _in_process_studies:
        return _in_process_studies[study]
    raise make_choice_error("study", study, [*_find_entry_points(), *_in_process_studies])
