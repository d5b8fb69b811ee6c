import click

from workbench.commands._terminal import print_text
from workbench.core.errors import WorkbenchError


def _parse_selection(assignments: tuple[str, ...]) -> dict[str, str]:
    for assignment in assignments:
        if "=" not in assignment:
            raise WorkbenchError(f"--select {assignment} must be NAME=VALUE, such as channel=LHip")
    return dict(assignment.split("=", 1) for assignment in assignments)


@click.command()
@click.argument("result")
@click.option(
    "--out", "-o", metavar="DIRECTORY", default="figures", show_default=True, help="Where to write."
)
@click.option("--format", type=click.Choice(["pdf", "svg", "png"]), default="pdf", show_default=True)
@click.option("--view", metavar="TITLE", multiple=True, help="A tab of the study's page.  [default: all]")
@click.option("--select", metavar="NAME=VALUE", multiple=True, help="A control, such as channel=LHip.")
@click.option("--width", default="double", show_default=True, help="single, double, or millimetres.")
@click.option("--overwrite", is_flag=True, help="Replace files of the same name, instead of numbering.")
def command(
    result: str,
    out: str,
    format: str,
    view: tuple[str, ...],
    select: tuple[str, ...],
    width: str,
    overwrite: bool,
) -> None:
    """Write the figures of a saved RESULT or sweep, and their numbers as CSV."""
    selection = _parse_selection(select)
    if reserved := selection.keys() & {"result", "directory", "format", "view", "width", "overwrite"}:
        raise WorkbenchError(f"--select {reserved.pop()}= names an option, and not a control of a view")
    from workbench.runs.figures import export

    for path in export(result, out, format, view=view, width=width, overwrite=overwrite, **selection):
        print_text(f"Saved {path}")
