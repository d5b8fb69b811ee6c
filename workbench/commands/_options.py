"""Command-line options derived from settings."""

import itertools
from collections.abc import Callable, Container, Sequence
from typing import Any, NamedTuple

import click
import param

from workbench.core.errors import WorkbenchError
from workbench.core.registry import get_studies, get_study
from workbench.core.settings import Options, coerce_value, format_value
from workbench.core.study import Study
from workbench.io.options import OPTION_ALIASES, PATH_OPTIONS, ReadOptions
from workbench.runs.arguments import validate_setting_names

KERNEL_OPTION = click.Option(
    ["--kernel"], metavar="NAME", help="Compute in a fresh Jupyter kernel; `workbench kernels` lists them."
)
OVERWRITE_OPTION = click.Option(
    ["--overwrite"], is_flag=True, help="Replace --out even if it is read-only or another kind of file."
)


class StudyArguments(NamedTuple):
    study: Study
    data: str | None
    read_options: dict[str, Any]
    settings: dict[str, Any]  # only those that were given


def _get_metavar(parameter: param.Parameter) -> str:
    if isinstance(parameter, param.Selector):
        return "|".join(map(format_value, parameter.objects))
    metavars = {param.Integer: "N", param.Number: "X", param.Tuple: "N,N,...", param.List: "A,B,..."}
    return next((text for kind, text in metavars.items() if isinstance(parameter, kind)), "TEXT")


def build_options(group: type[Options], setting_names: Container[str] = ()) -> list[click.Parameter]:
    """Return an option for each parameter, None unless given. An alias yields to one of `setting_names`."""
    options: list[click.Parameter] = []
    for name, parameter in group.get_parameters().items():
        flag, text = name.replace("_", "-"), parameter.doc or ""
        if parameter.default not in (None, "", []):
            text = f"{text}  [default: {format_value(parameter.default)}]"
        if isinstance(parameter, param.Boolean):
            options.append(click.Option([f"--{flag}/--no-{flag}", name], default=None, help=text))
        else:
            aliases = [
                f"--{alias}"
                for alias, target in OPTION_ALIASES.items()
                if target == name and alias not in setting_names
            ]
            metavar = "PATH" if name in PATH_OPTIONS else _get_metavar(parameter)
            options.append(click.Option([f"--{flag}", *aliases, name], metavar=metavar, help=text))
    return options


def pop_option_values(group: type[Options], values: dict[str, Any]) -> dict[str, Any]:
    """Remove the group's options from `values`, and return those that were given, coerced."""
    raw_values = {name: (parameter, values.pop(name)) for name, parameter in group.get_parameters().items()}
    return {
        name: coerce_value(parameter, text)
        for name, (parameter, text) in raw_values.items()
        if text is not None
    }


class _StudyCommand(click.Command):
    """A study's command, whose help lists settings and read options in separate sections."""

    def __init__(
        self, study: Study, action: Callable[..., None], command_options: Sequence[click.Parameter]
    ) -> None:
        validate_setting_names(study)
        self._study, self._action = study, action
        self._sections = {
            "Options": list(command_options),
            "Settings": build_options(study.settings),
            "Reading DATA": build_options(ReadOptions, study.settings.get_parameters()),
        }
        default = f"the example {study.default_example}" if study.default_example else "a simulation"
        data_help = "DATA is a file, a directory or an example's name"
        data_help += "." if not study.has_example else f"; by default, {default}."
        super().__init__(
            study.name,
            params=[click.Argument(["data"], required=False), *itertools.chain(*self._sections.values())],
            help=f"{study.question or study.title}\n\n{data_help}",
        )

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for title, options in self._sections.items():
            with formatter.section(title):
                formatter.write_dl([row for option in options if (row := option.get_help_record(ctx))])

    def invoke(self, ctx: click.Context) -> None:
        values = dict(ctx.params)
        if (data := values.pop("data")) == "":  # the expansion of an unset shell variable
            raise WorkbenchError("DATA is empty; name a file, or leave it out for the example")
        arguments = StudyArguments(
            self._study,
            data,
            pop_option_values(ReadOptions, values),
            pop_option_values(self._study.settings, values),
        )
        self._action(arguments, **values)


class StudyCommands(click.Group):
    """`COMMAND STUDY [DATA] [OPTIONS]`, which calls `action(arguments, **command_option_values)`."""

    def __init__(self, action: Callable[..., None], *command_options: click.Parameter) -> None:
        super().__init__(
            options_metavar="",
            subcommand_metavar="STUDY [DATA] [OPTIONS]",
            context_settings={
                "ignore_unknown_options": True
            },  # so that `get_command` reports a misplaced option
        )
        self._action, self._command_options = action, command_options

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Studies (add --help after one for its settings)"):
            formatter.write_dl(
                [(study.name, study.question or study.title) for study in get_studies().values()]
            )

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command:
        if cmd_name.startswith("-") or "." in cmd_name:
            raise WorkbenchError(f"name the study before {cmd_name}: {', '.join(get_studies())}")
        return _StudyCommand(get_study(cmd_name), self._action, self._command_options)
