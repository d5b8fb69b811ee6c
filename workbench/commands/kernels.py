import math
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import click

from workbench.commands._terminal import print_text
from workbench.core.errors import WorkbenchError
from workbench.core.settings import format_value

_UNUSABLE_PREFIX = "unusable:"


def _describe_kernel(name: str) -> str:
    from workbench.runs.kernels import probe_kernel

    try:
        return probe_kernel(name)
    except WorkbenchError as error:
        return f"{_UNUSABLE_PREFIX} {error}"


@click.group(invoke_without_command=True)
@click.pass_context
def command(context: click.Context) -> None:
    if context.invoked_subcommand is None:
        context.invoke(list_kernels)


@command.command("list")
def list_kernels() -> None:
    """Start each kernel, and list the devices that it finds."""
    from workbench.runs.kernels import get_default_kernel, get_kernel_specs

    names, default = list(get_kernel_specs()), get_default_kernel()
    width = max(map(len, names))
    with ThreadPoolExecutor(4) as pool:
        for name, description in zip(names, pool.map(_describe_kernel, names), strict=True):
            print_text(
                f"{name:{width}}  {description}{'  (the default of pages)' if name == default else ''}"
            )


@command.command()
@click.argument("name")
@click.option("--python", metavar="PATH", help="The environment's python.  [default: this one]")
@click.option("--gpu", type=click.IntRange(0), metavar="N", help="The GPU, as nvidia-smi numbers it.")
def add(name: str, python: str | None, gpu: int | None) -> None:
    """Register a kernel for this user."""
    from workbench.runs.kernels import add_kernel

    print_text(f"Registered {name} in {add_kernel(name, python, gpu)}")
    print_text(f"{name}  {(description := _describe_kernel(name))}")
    if description.startswith(_UNUSABLE_PREFIX):
        print_text(f"Fix that environment, or remove the kernel with `jupyter kernelspec remove {name}`.")
    elif gpu is not None and description == "cpu":
        print_text(f"Its torch does not see GPU {gpu}; check the driver, and that torch is a CUDA build.")


def _describe_timing(study_name: str, timing: dict[str, Any]) -> str:
    settings = " ".join(f"{name}={format_value(value)}" for name, value in timing["settings"].items())
    line = f"{study_name} {settings}".strip() + f": CPU {timing['cpu_seconds']:.2f} s"
    if "gpu_seconds" not in timing:
        return line
    agreement = "; ".join(timing["differences"]) or "the metrics agree"
    speed_up = timing["cpu_seconds"] / timing["gpu_seconds"]
    return f"{line}, GPU {timing['gpu_seconds']:.2f} s, speed-up {speed_up:.1f}x; {agreement}"


def _describe_crossover(study_name: str, seconds: float) -> str:
    if seconds == math.inf:
        return f"{study_name}: auto stays on the CPU"
    return f"{study_name}: auto takes the GPU for work that the CPU would need over {seconds:.0f} s for"


@command.command()
@click.argument("name")
@click.argument("study_names", metavar="[STUDY]...", nargs=-1)
def check(name: str, study_names: tuple[str, ...]) -> None:
    """Time each GPU study on the kernel's CPU and GPU, and store when `auto` should take the GPU."""
    from workbench.core.registry import get_studies, get_study
    from workbench.runs.device_check import check_study
    from workbench.runs.kernels import call_in_kernel, probe_kernel

    studies = [get_study(study_name) for study_name in study_names] or get_studies().values()
    print_text(f"{name}  {(devices := probe_kernel(name))}")
    if devices == "cpu":
        print_text("Its torch finds no GPU, so only the CPU is timed.")
    failed_names = []
    for study in (study for study in studies if study.settings.uses_gpu):
        try:
            report = call_in_kernel(name, check_study, study.name)
        except WorkbenchError as error:
            print_text(f"{study.name}: {error}")
            failed_names.append(study.name)
            continue
        for timing in report["timings"]:
            print_text(_describe_timing(study.name, timing))
        if "crossover_seconds" in report:
            print_text(_describe_crossover(study.name, report["crossover_seconds"]))
        if any(timing.get("differences") for timing in report["timings"]):
            failed_names.append(study.name)
    if failed_names:
        raise WorkbenchError(f"the check failed for {', '.join(failed_names)}")
