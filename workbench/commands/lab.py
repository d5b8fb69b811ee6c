import os
import subprocess
import sys
from pathlib import Path

import click

from workbench.commands._terminal import print_text
from workbench.core.paths import get_workspace_directory


@click.command(context_settings={"ignore_unknown_options": True}, epilog="Other options go to JupyterLab.")
@click.option(
    "--directory", type=click.Path(file_okay=False, path_type=Path), help="The directory for the notebooks."
)
@click.argument("jupyter_options", nargs=-1, type=click.UNPROCESSED)
def command(directory: Path | None, jupyter_options: tuple[str, ...]) -> None:
    from workbench.runs.notebooks import copy_notebooks

    directory = directory or get_workspace_directory("notebooks")
    copy_notebooks(directory)
    print_text(f"Your notebooks are in {directory}")
    argv = [
        sys.executable,
        "-m",
        "jupyterlab",
        "--ip=127.0.0.1",
        f"--ServerApp.root_dir={directory}",
        "--MultiKernelManager.kernel_manager_class=workbench.runs.lab_kernels.PrivateKernelManager",
        *jupyter_options,
    ]
    if os.name != "posix":
        raise SystemExit(subprocess.call(argv))
    os.execv(sys.executable, argv)
