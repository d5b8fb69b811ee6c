from __future__ import annotations

import json
from pathlib import Path
from typing import TYPE_CHECKING

import click

from workbench.commands._terminal import print_text
from workbench.core.progress import open_progress
from workbench.io.relocation import get_option_paths

if TYPE_CHECKING:
    import xarray as xr


def _load_result(name: str) -> xr.Dataset:
    """Return the result in a file, a stored run or an exported run's archive."""
    from workbench.io.directories import extract_archive
    from workbench.io.loading import load
    from workbench.io.output_file import detect_output_kind
    from workbench.runs.run_store import find_result_path

    path = Path(name).expanduser()
    if path.suffix.lower() == ".zip" and detect_output_kind(path) == "run":
        return load(find_result_path(str(next(extract_archive(path).iterdir()))))
    return load(name if path.suffix else find_result_path(name))


@click.command()
@click.argument("result")
@click.option("--data", metavar="FILE", help="Where the input is now, if it has moved.")
@click.option("--behaviour", metavar="FILE", help="The same for the file of behaviour.")
@click.option("--inputs", metavar="FILE", help="The same for the file of inputs.")
@click.option("--events", metavar="FILE", help="The same for the table of events.")
def command(result: str, data: str | None, **paths: str | None) -> None:
    """Run a saved result again and say whether the numbers agree.

    RESULT is a .nc file, a stored run's id or directory, or an exported .zip.
    The exit status is 1 if anything has changed.
    """
    from workbench.runs.rerun import rerun_result

    stored = _load_result(result)
    with open_progress(True) as progress:
        comparison = rerun_result(
            stored, data, progress, **{name: path for name, path in paths.items() if path}
        )
    if comparison.input_changed:
        has_joined_files = get_option_paths(json.loads(stored.attrs["read_options"]))
        subject = f"{data or stored.attrs['source']}{', or a file joined to it,' if has_joined_files else ''}"
        print_text(f"The input {subject} has changed since this result was made.")
    for release, change in comparison.method_changes.items() if comparison.differences else ():
        print_text(f"The method changed in release {release}: {change}")
    print_text("The numbers differ:" if comparison.differences else "The numbers agree.")
    for name, text in comparison.differences.items():
        print_text(f"  {name}: {text}")
    raise SystemExit(int(comparison.input_changed or bool(comparison.differences)))
