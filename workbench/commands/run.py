from __future__ import annotations

from typing import TYPE_CHECKING

import click

from workbench.commands._options import KERNEL_OPTION, OVERWRITE_OPTION, StudyArguments, StudyCommands
from workbench.commands._terminal import print_text
from workbench.core.errors import WorkbenchError
from workbench.core.progress import open_progress
from workbench.core.settings import format_value
from workbench.io.output_file import OutputFile
from workbench.io.relocation import list_input_paths
from workbench.runs.arguments import may_need_dask
from workbench.runs.startup import hide_dask

if TYPE_CHECKING:
    import xarray as xr

    from workbench.runs.run_store import Run


def execute_and_summarize(run: Run, recording: xr.Dataset | None = None) -> None:
    """Execute a run and print its conclusion and metrics."""
    from workbench.core.results import summary
    from workbench.runs.lifecycle import execute_and_wait

    print_text(f"Run {run.id}")
    try:
        with open_progress(True) as progress:
            result = execute_and_wait(run, progress, recording)
    except KeyboardInterrupt:
        print_text(f"\nCancelled; `workbench runs resume {run.id}` resumes it.", err=True)
        raise SystemExit(130) from None
    print_text(summary(result))
    print_text(f"Stored in {run.directory}")


def save_result_copy(run: Run, output: OutputFile) -> None:
    with output.write() as temporary_path:
        run.copy_result(temporary_path)
    print_text(f"Saved {output.path}")


def _describe_dry_run(arguments: StudyArguments) -> str:
    from workbench.runs.compute import build_settings, load_recording

    recording = load_recording(arguments.study, arguments.data, arguments.read_options)
    settings = build_settings(arguments.study, recording, arguments.settings)
    if describe := arguments.study.dry_run:
        return describe(recording, settings)
    sizes = {} if recording is None else recording["signal"].sizes
    entries = [*sizes.items(), *settings.to_dict().items()]
    return "\n".join(f"{name}: {format_value(value)}" for name, value in entries)


def _run_study(
    arguments: StudyArguments, out: str | None, overwrite: bool, kernel: str | None, dry_run: bool
) -> None:
    from workbench.runs.processes import is_secondary_rank

    study, data, read_options, values = arguments
    if not may_need_dask(study, data, read_options):
        hide_dask()
    if dry_run:
        if not is_secondary_rank():
            print_text(_describe_dry_run(arguments))
        return
    from workbench.runs.api import run
    from workbench.runs.compute import load_recording
    from workbench.runs.lifecycle import create_run

    if is_secondary_rank():
        if kernel:
            raise WorkbenchError("torchrun has already chosen the processes; leave out --kernel")
        run(study.name, data, progress=False, **read_options, **values)
        return
    output = OutputFile(
        out,
        "result",
        list_input_paths(data, read_options),
        overwrite=overwrite,
        default_name=f"{study.name}.nc",
        suffix=".nc",
    )
    recording = (
        None if kernel else load_recording(study, data, read_options)
    )  # an unreadable file leaves no run
    stored_run = create_run(study, data, read_options, values, kernel)
    execute_and_summarize(stored_run, recording)
    save_result_copy(stored_run, output)


command = StudyCommands(
    _run_study,
    click.Option(["--out"], metavar="FILE", help="A copy of the result.  [default: STUDY.nc]"),
    OVERWRITE_OPTION,
    KERNEL_OPTION,
    click.Option(["--dry-run"], is_flag=True, help="Print what would be computed, and stop."),
)
