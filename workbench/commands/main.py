"""The `workbench` command. A subcommand's module is imported only when it is used, so help is instant."""

import os
from importlib import import_module
from typing import Any

import click

from workbench.commands._signals import clean_up_on_termination
from workbench.commands._terminal import escape_control_characters
from workbench.core.errors import WorkbenchError, make_choice_error
from workbench.runs.startup import reduce_garbage_collection, skip_iri_grammars

COMMANDS = {
    "app": "Open the dashboards.",
    "lab": "Open JupyterLab on your own copy of the notebooks.",
    "run": "Run a study and save its result.",
    "report": "Run a study's notebook and write one HTML report.",
    "export": "Write a result's figures as PDF, SVG or PNG, and their numbers as CSV.",
    "rerun": "Run a saved result again and say whether the numbers agree.",
    "sweep": "Run a study over a grid of settings, on a Dask cluster.",
    "runs": "List, compare, resume, export and delete stored runs.",
    "kernels": "List and register the Jupyter kernels that can take a run.",
    "evidence": "Show or finalise the evidence gate of a pair-operator run.",
    "compress": "Compress spike counts without loss.",
    "decompress": "Restore compressed spike counts.",
    "data": "List the examples, look into a file, or download a data set.",
    "prepare": "Compile the models and fit the examples ahead of their first use.",
}


class _UsageError(click.ClickException):
    """A usage error that is printed without the usage lines."""

    exit_code = click.UsageError.exit_code


class _LazyCommandGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command:
        if cmd_name not in COMMANDS:
            raise click.UsageError(str(make_choice_error("command", cmd_name, COMMANDS)))
        command = import_module(f"workbench.commands.{cmd_name}").command
        command.help = command.help or COMMANDS[cmd_name]
        return command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl(list(COMMANDS.items()))

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except click.exceptions.NoArgsIsHelpError:
            raise
        except click.UsageError as error:
            message = escape_control_characters(error.format_message())
            raise _UsageError(message) from None
        except BrokenPipeError:
            raise
        except (WorkbenchError, OSError) as error:
            raise click.ClickException(escape_control_characters(str(error))) from None
        except MemoryError:
            raise click.ClickException("out of memory; select fewer channels or a shorter time") from None


@click.group(
    cls=_LazyCommandGroup, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110}
)
@click.version_option(package_name="neuro-workbench")
@click.pass_context
def main(context: click.Context) -> None:
    """Open a recording, fit a model, explore the answer and hand on a report that reproduces it."""
    # Spin-waiting threads make a fit many times slower when other processes compete for the cores.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    skip_iri_grammars()
    reduce_garbage_collection()
    if context.invoked_subcommand != "app":
        context.with_resource(clean_up_on_termination())
