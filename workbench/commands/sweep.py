import click
import param

from workbench.commands._options import OVERWRITE_OPTION, StudyArguments, StudyCommands
from workbench.commands._terminal import print_text
from workbench.core.errors import WorkbenchError
from workbench.io.output_file import OutputFile
from workbench.io.relocation import list_input_paths

_MAX_PRINTED_ROWS = 60


def parse_grid(texts: tuple[str, ...], parameters: dict[str, param.Parameter]) -> dict[str, list[str]]:
    """Parse `NAME=A,B` options. Slashes separate the values of a tuple or list setting."""
    grid: dict[str, list[str]] = {}
    for text in texts:
        name, _, values = text.partition("=")
        if not values.strip():
            raise WorkbenchError(f"--grid {text} needs a setting and its values, such as seed=0,1,2")
        name = name.strip().replace("-", "_")
        has_commas = isinstance(parameters.get(name), param.Tuple | param.List | param.ListSelector)
        items = map(str.strip, values.split("/" if has_commas else ","))
        grid.setdefault(name, []).extend(filter(None, items))
    return grid


def _run_sweep(
    arguments: StudyArguments,
    grid: tuple[str, ...],
    scheduler: str | None,
    workers: int | None,
    out: str | None,
    overwrite: bool,
) -> None:
    study, data, read_options, settings = arguments
    axes = parse_grid(grid, parameters := study.settings.get_parameters())
    if data and "=" in data and data.partition("=")[0].replace("-", "_") in (*parameters, "data"):
        raise WorkbenchError(f"each setting needs its own --grid: write --grid {data}")
    from workbench.runs.sweep_recordings import expand_data_axis
    from workbench.runs.sweep_results import (
        describe_failures,
        get_metric_variables,
        make_sweep_output,
        write_sweep,
    )

    axes = expand_data_axis(axes)
    inputs = [*list_input_paths(data, read_options), *axes.get("data", ())]
    output = make_sweep_output(out, inputs, overwrite)

    def get_plot_output() -> OutputFile:
        return OutputFile(output.path.with_suffix(".html"), "sweep plot", inputs, overwrite=overwrite)

    if has_plot := output.path.suffix.lower() == ".nc":
        get_plot_output()  # fail before the computation
    from workbench.runs.sweeps import open_sweep

    try:
        with open_sweep(study, data, axes, read_options | settings, scheduler, workers) as result:
            write_sweep(result, output)
    except KeyboardInterrupt:
        print_text("\nInterrupted; the same command resumes the sweep.", err=True)
        raise SystemExit(130) from None
    metric_names = [variable.name for variable in get_metric_variables(result)]
    table = result[metric_names or ["fit_seconds"]].to_dataframe(list(axes))
    print_text(table.to_string(max_rows=_MAX_PRINTED_ROWS, float_format="{:.5g}".format))
    for note in result.attrs.get("notes", "").splitlines():
        print_text(f"Note: {note}")
    for line in describe_failures(result):
        print_text(line, err=True)
    print_text(f"Saved {output.path}")
    if has_plot:
        from workbench.runs.sweep_view import save_sweep_plot

        save_sweep_plot(result, plot_output := get_plot_output())
        print_text(f"Saved {plot_output.path}")


command = StudyCommands(
    _run_sweep,
    click.Option(
        ["--grid"],
        multiple=True,
        required=True,
        metavar="NAME=A,B,...",
        help="One setting's values; repeat it for more. Slashes separate tuples: roles=1,1,1/2,2,2. "
        "data=a.nc,b.nc or a glob fits each recording.",
    ),
    click.Option(["--scheduler"], metavar="ADDRESS", help="Join this Dask cluster instead of starting one."),
    click.Option(
        ["--workers"], type=click.IntRange(1), metavar="N", help="Local workers.  [default: one a core]"
    ),
    click.Option(
        ["--out"],
        metavar="FILE",
        help="The sweep, as .csv, or as .nc with its plot beside it.  [default: sweep.nc]",
    ),
    OVERWRITE_OPTION,
)
