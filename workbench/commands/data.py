"""`workbench data`: list, preview and download recordings."""

from typing import Any

import click

from workbench.commands._options import build_options, pop_option_values
from workbench.commands._terminal import escape_control_characters, print_text
from workbench.io.options import ReadOptions


@click.group(invoke_without_command=True)
@click.pass_context
def command(context: click.Context) -> None:
    if context.invoked_subcommand is None:
        context.invoke(list_examples)


@command.command("list")
def list_examples() -> None:
    """List the examples and the data sets to download, with their credits."""
    from workbench.io.downloads import DOWNLOADS, is_fetched
    from workbench.io.examples import get_examples

    width = max(map(len, [*get_examples(), *DOWNLOADS])) + 2
    for name, example in get_examples().items():
        print_text(f"{name:{width}}{example.label}. {example.credit}")
    print_text("\nWith `workbench data fetch NAME`:")
    for name, download in DOWNLOADS.items():
        state = "downloaded" if is_fetched(name) else download.size
        print_text(f"{name:{width}}{download.title} ({state}). {download.credit}")


@command.command("show", params=[click.Argument(["data"]), *build_options(ReadOptions)])
def show_preview(data: str, **values: Any) -> None:
    """Show the shape, sampling rate and missing data of a file, a directory or an example."""
    from workbench.io.describe import build_preview, format_sparkline

    preview = build_preview(data, **pop_option_values(ReadOptions, values))
    lines = [f"{name:11}{fact}" for name, fact in preview.properties.items()]
    lines += [f"{'Note':11}{note}" for note in preview.notes] + [""]
    names = [escape_control_characters(str(name))[:24] for name in preview.traces["channel"].values]
    width = max(9, *map(len, names)) + 2
    lines += [
        f"{name:{width}}{format_sparkline(trace)}"
        for name, trace in zip(names, preview.traces.values.T, strict=True)
    ]
    print_text("\n".join(line.replace("\n", " ") for line in lines))


@command.command("fetch")
@click.argument("name")
@click.option("--mirror", metavar="URL", help="Another address that serves the same files.")
def fetch_data(name: str, mirror: str | None) -> None:
    """Download a public data set and check its files. NAME then opens like an example's."""
    from tqdm import tqdm

    from workbench.io.downloads import DOWNLOADS, fetch_dataset, read_checksums

    file_count = len(read_checksums(name)) if name in DOWNLOADS else 0
    with tqdm(desc=name, total=file_count, unit="file", leave=False, disable=None) as bar:
        directory = fetch_dataset(name, mirror, bar.update)
    options = "".join(f", {option}={value}" for option, value in DOWNLOADS[name].options.items())
    print_text(f'Saved in {directory}. Open it with wb.load("{name}"{options}).\n{DOWNLOADS[name].credit}')
