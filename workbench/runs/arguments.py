"""Validation of a run's arguments before any data are read. It imports nothing slow."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from workbench.core.errors import WorkbenchError, make_choice_error
from workbench.core.settings import coerce_value
from workbench.core.study import Study
from workbench.io.options import OPTION_ALIASES, ReadOptions
from workbench.io.relocation import list_input_paths
from workbench.runs.source_hash import is_builtin

_EAGER_SUFFIXES = frozenset([".csv", ".mat", ".nc", ".npy", ".npz", ".nwb", ".tsv"])
# The parameters of `wb.run` and `wb.sweep`, and the options of their commands.
RESERVED_NAMES = frozenset(
    [
        "study",
        "data",
        "kernel",
        "progress",
        "grid",
        "scheduler",
        "workers",
        "out",
        "overwrite",
        "dry_run",
        "help",
    ]
)


def validate_setting_names(study: Study) -> None:
    """Raise if a setting shares its name with a read option or with an option of a command."""
    for name in study.settings.get_parameters():
        if name in RESERVED_NAMES or name in ReadOptions.get_parameters():
            owner = "an option of run or sweep" if name in RESERVED_NAMES else "a read option"
            raise WorkbenchError(
                f"the setting {name!r} of the study {study.name!r} has the name of {owner}; "
                f"rename it in {study.settings.__name__}"
            )


def split_keywords(study: Study, keywords: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the read options and the coerced settings among `keywords`."""
    validate_setting_names(study)
    parameters = study.settings.get_parameters()
    read_options, settings = {}, {}
    for name, value in keywords.items():
        if name in parameters:
            settings[name] = coerce_value(parameters[name], value)
        elif name in ReadOptions.get_parameters() or name in OPTION_ALIASES:
            read_options[name] = value
        else:
            raise make_choice_error("setting", name, [*parameters, *ReadOptions.get_parameters()])
    return read_options, settings


def resolve_data(study: Study, data: Any, read_options: Mapping[str, Any] | None) -> Any:
    """Return `data`, or else the name of the study's default example, or else None for a simulation."""
    if data is not None:
        return data
    if not study.has_example:
        raise WorkbenchError(
            f"the study {study.name!r} has no default_example; give it data, such as a file or 'resting-fmri'"
        )
    if study.default_example is None and (overrides := ReadOptions(**(read_options or {})).get_overrides()):
        raise WorkbenchError(
            f"{next(iter(overrides))} is a read option for a recording, but none was given, "
            f"so {study.name} simulates"
        )
    return study.default_example


def may_need_dask(study: Study, data: str | None, read_options: Mapping[str, Any]) -> bool:
    """Return whether the study, or the reader of one of its inputs, may use Dask."""
    paths = map(Path, list_input_paths(None if data == study.default_example else data, read_options))
    return not is_builtin(study) or any(p.suffix.lower() not in _EAGER_SUFFIXES or p.is_dir() for p in paths)
