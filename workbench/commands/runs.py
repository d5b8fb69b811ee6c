import sys
from pathlib import Path

import click

from workbench.commands._options import OVERWRITE_OPTION
from workbench.commands._terminal import escape_control_characters, print_text
from workbench.core.errors import WorkbenchError
from workbench.core.settings import format_value
from workbench.io.output_file import OutputFile
from workbench.io.relocation import list_input_paths
from workbench.runs import run_tables
from workbench.runs.processes import is_secondary_rank
from workbench.runs.run_store import find_run, list_runs
from workbench.runs.uploads import delete_upload, find_exclusive_uploads

_ID_ARGUMENT = click.argument("name", metavar="ID")
_IDS_ARGUMENT = click.argument("names", metavar="ID...", nargs=-1, required=True)


@click.group(invoke_without_command=True)
@click.pass_context
def command(context: click.Context) -> None:
    if context.invoked_subcommand is None:
        context.invoke(print_runs)


@command.command("list")
def print_runs() -> None:
    """List the runs, newest first."""
    rows = [run_tables.build_run_row(run) for run in list_runs()]
    if rows:
        print_text(run_tables.format_table([run_tables.RUN_COLUMNS, *rows]))
    else:
        print_text("No runs yet; try `workbench run kalman`.")


@command.command("open")
@_ID_ARGUMENT
def open_run(name: str) -> None:
    """Show a run's settings, metrics and log, and the address of its page."""
    run = find_run(name)
    settings = run.request.read_options | run.request.settings
    overview_rows = [
        *zip(run_tables.RUN_COLUMNS, run_tables.build_run_row(run), strict=True),
        ("Directory", str(run.directory)),
        ("Page", f"/{run.request.study}?run={run.id} in `workbench app`"),
    ]
    for rows in (
        overview_rows,
        [(key, format_value(value)) for key, value in settings.items()],
        run_tables.build_metric_rows([run]),
    ):
        if rows:
            print_text(run_tables.format_table(rows) + "\n")
    print_text(run.read_log())


command.add_command(open_run, "show")


@command.command()
@_IDS_ARGUMENT
def compare(names: tuple[str, ...]) -> None:
    """Show the settings that differ, and the metrics side by side."""
    if len(names) < 2:
        raise WorkbenchError("name two or more runs to compare")
    runs = [find_run(name) for name in names]
    blank_row = [""] * (len(runs) + 1)
    rows = [
        ["", *names],
        *run_tables.build_differing_setting_rows(runs),
        blank_row,
        *run_tables.build_metric_rows(runs),
    ]
    print_text(run_tables.format_table(rows))


@command.command(params=[OVERWRITE_OPTION])
@_ID_ARGUMENT
@click.option("--kernel", metavar="NAME", help="Resume in this kernel.  [default: where it started]")
@click.option("--out", metavar="FILE", help="Also save a copy of the result.")
def resume(name: str, kernel: str | None, out: str | None, overwrite: bool) -> None:
    """Resume a cancelled or failed run from its checkpoints."""
    from workbench.commands.run import execute_and_summarize, save_result_copy
    from workbench.runs.execute import execute_run
    from workbench.runs.kernels import validate_kernel_name

    run = find_run(name)
    if is_secondary_rank():
        execute_run(run)
        return
    inputs: list[str | Path] = [*list_input_paths(run.source, run.read_options), run.directory]
    output = OutputFile(out, "result", inputs, overwrite=overwrite, suffix=".nc") if out else None
    kernel = kernel or run.get_status().kernel
    run.reopen(kernel and validate_kernel_name(kernel))
    execute_and_summarize(run)
    if output:
        save_result_copy(run, output)


@command.command()
@_IDS_ARGUMENT
def cancel(names: tuple[str, ...]) -> None:
    """Stop runs, keeping their checkpoints."""
    for run in [find_run(name) for name in names]:
        run.cancel()
        print_text(f"{run.id} is {run.get_status().state}")


@command.command(params=[OVERWRITE_OPTION])
@_ID_ARGUMENT
@click.option(
    "--out", metavar="FILE", help="A .zip for the directory, or a .nc for the result.  [default: ID.zip]"
)
@click.option(
    "--with-inputs", is_flag=True, help="Put the input files in the .zip, so that it reruns anywhere."
)
def export(name: str, out: str | None, with_inputs: bool, overwrite: bool) -> None:
    """Copy a run out of the workspace."""
    run = find_run(name)
    suffix = Path(out).suffix.lower() if out else ".zip"
    if suffix not in (".zip", ".nc"):
        raise WorkbenchError(f"{out} must end in .zip or .nc")
    if with_inputs and suffix != ".zip":
        raise WorkbenchError(f"--with-inputs makes an archive, so {out} must end in .zip")
    inputs = [] if run.request_error else list_input_paths(run.source, run.read_options)
    kind = "run" if suffix == ".zip" else "result"
    output = OutputFile(
        out, kind, [*inputs, run.directory], overwrite=overwrite, default_name=f"{run.id}.zip"
    )
    with output.write() as temporary_path:
        if with_inputs:
            from workbench.runs.input_export import list_archive_inputs

            run.export(temporary_path, list_archive_inputs(run))
        else:
            (run.export if kind == "run" else run.copy_result)(temporary_path)
    print_text(f"Saved {output.path}")


@command.command()
@_IDS_ARGUMENT
@click.option(
    "--uploads/--keep-uploads",
    "deletes_uploads",
    default=None,
    help="Also delete the uploaded files that nothing else uses.  [default: ask, or keep without a terminal]",
)
def delete(names: tuple[str, ...], deletes_uploads: bool | None) -> None:
    """Delete runs permanently."""
    runs = [find_run(name) for name in dict.fromkeys(names)]
    upload_paths = find_exclusive_uploads(runs)
    for run in runs:
        run.delete()
        print_text(f"Deleted {run.id}")
    is_interactive = deletes_uploads is None and sys.stdin.isatty()
    for path in upload_paths:
        question = escape_control_characters(f"No other run uses the upload {path.name}. Delete it too?")
        if deletes_uploads or (is_interactive and click.confirm(question)):
            delete_upload(path)
            print_text(f"Deleted the upload {path.name}")
        else:
            print_text(f"Kept the upload {path}, which no other run uses")
