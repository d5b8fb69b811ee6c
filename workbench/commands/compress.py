from pathlib import Path
from typing import Any

import click

from workbench.commands._options import build_options, pop_option_values
from workbench.commands._terminal import print_text
from workbench.core.errors import WorkbenchError
from workbench.core.formatting import format_count
from workbench.core.progress import open_progress
from workbench.io.options import ReadOptions
from workbench.io.output_file import OutputFile
from workbench.io.relocation import list_input_paths

_MAX_IN_MEMORY_BYTES, _CHUNK_BYTES = 1 << 27, 1 << 25


def _compress(data: str, out: str | None, overwrite: bool, counts_only: bool, **values: Any) -> None:
    """Compress spike counts without loss, keeping trials, channel names and times.

    DATA is a file or an example's name. A file of spike times needs --bin-width.
    """
    read_options = ReadOptions(**pop_option_values(ReadOptions, values))

    from workbench.core.results import is_result
    from workbench.io.loading import load, open_data
    from workbench.spikes.archive import write_archive

    output = OutputFile(
        out,
        None,
        list_input_paths(data, read_options.get_overrides()),
        overwrite=overwrite,
        default_name=f"{Path(data).stem}.spk",
    )
    with open_data(data, read_options) as dataset, open_progress(True) as progress:
        if is_result(dataset):
            raise WorkbenchError(f"{data} is a result of {dataset.attrs['study']}, not a recording")
        other_variables = [str(name) for name in dataset.data_vars if name != "signal"]
        if counts_only:
            dataset, other_variables = dataset.drop_vars(other_variables), []
        signal = dataset["signal"]
        if signal.nbytes > _MAX_IN_MEMORY_BYTES and not signal.variable._in_memory:
            total_steps = signal.sizes["time"] * signal.sizes.get("trial", 1)
            steps = max(1, _CHUNK_BYTES * total_steps // signal.nbytes)
            chunks = {dim: {"trial": 1, "time": steps}.get(str(dim), -1) for dim in signal.dims}
            dataset["signal"] = signal.variable.chunk(chunks)
        recording = load(dataset)
        target = write_archive(recording, output, progress)
    trials, steps, channels = recording["signal"].shape
    shape = " × ".join(map(format_count, (trials, steps, channels), ("trial", "bin", "channel")))
    print_text(f"{shape} in {target.stat().st_size:,} bytes")
    if other_variables:
        print_text(f"That includes {', '.join(other_variables)}, which --counts-only leaves out.")
    print_text(f"Saved {target}")


command = click.Command(
    "compress",
    callback=_compress,
    help=_compress.__doc__,
    params=[
        click.Argument(["data"]),
        click.Option(["--out", "-o"], metavar="FILE", help="The compressed file.  [default: NAME.spk]"),
        click.Option(["--overwrite"], is_flag=True, help="Replace --out if it exists."),
        click.Option(
            ["--counts-only"], is_flag=True, help="Leave out behaviour, inputs and other variables."
        ),
        *build_options(ReadOptions),
    ],
)
