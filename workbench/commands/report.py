import sys

import click

from workbench.commands._options import KERNEL_OPTION, OVERWRITE_OPTION, StudyArguments, StudyCommands
from workbench.commands._terminal import print_text
from workbench.io.output_file import OutputFile
from workbench.io.relocation import list_input_paths
from workbench.runs.startup import hide_dask


def _write_report(arguments: StudyArguments, out: str | None, overwrite: bool, kernel: str | None) -> None:
    from workbench.runs.kernels import CURRENT_ENVIRONMENT_KERNEL
    from workbench.runs.report import has_bundled_notebook, make_report

    if has_bundled_notebook(arguments.study):
        hide_dask()  # this process only draws
    default_name = f"{arguments.study.name}.html"
    output = OutputFile(
        out,
        "report",
        list_input_paths(arguments.data, arguments.read_options),
        overwrite=overwrite,
        default_name=default_name,
        suffix=".html",
    )
    page = make_report(
        *arguments, kernel=kernel or CURRENT_ENVIRONMENT_KERNEL, progress_bar=sys.stderr.isatty()
    )
    with output.write() as temporary_path:
        temporary_path.write_bytes(page)
    print_text(f"Saved {output.path}")


command = StudyCommands(
    _write_report,
    click.Option(["--out"], metavar="FILE", help="The report.  [default: STUDY.html]"),
    OVERWRITE_OPTION,
    KERNEL_OPTION,
)
