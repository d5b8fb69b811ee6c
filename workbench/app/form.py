"""The values of a group of settings, as the user has entered them."""

import contextlib
import re
from collections.abc import Callable, Mapping
from typing import Any

import param

from workbench.core.errors import WorkbenchError
from workbench.core.settings import Options, StudySettings, coerce_value, format_value


class SettingsForm:
    """`on_change` follows each edit, valid or not. `controls.html` draws the fields."""

    secondary_title = "More settings"

    def __init__(self, options_class: type[Options], on_change: Callable[[], object]) -> None:
        self.options_class, self._on_change = options_class, on_change
        self.parameters, self.values = options_class.get_parameters(), options_class().to_dict()
        self.names = [name for name, parameter in self.parameters.items() if (parameter.precedence or 0) >= 0]
        # By default, the first few that the class itself declares.
        own_names = [name for name in self.names if name not in StudySettings.get_parameters()]
        self.primary_names = options_class.primary_settings or own_names[:4]
        self.secondary_names = [name for name in self.names if name not in self.primary_names]
        self.invalid_name: str | None = None
        self._slider_limits: dict[str, tuple[float, float]] = {}  # widened by each value outside them

    def get_values(self) -> dict[str, Any]:
        """Return the validated values, or raise `WorkbenchError`."""
        return self.options_class(**self.values).to_dict()

    def set_values(self, values: Mapping[str, Any]) -> None:
        """Show these values, without calling `on_change`."""
        self.values |= values

    def get_portable_edits(self, defaults: Mapping[str, Any]) -> dict[str, Any]:
        """Return the unvalidated values that differ from `defaults` and suit any recording.

        A list of floats or of names is in one recording's units, or names its channels, so it is omitted.
        """
        return {
            name: value
            for name, value in self.values.items()
            if value != defaults[name]
            and getattr(self.parameters[name], "item_type", None) not in (float, str)
        }

    def edit(self, name: str, value: Any) -> None:
        self.values[name] = value
        with contextlib.suppress(WorkbenchError):  # `get_values` raises it
            self.values[name] = coerce_value(self.parameters[name], value)
        if name == "preset":
            preset_keys = {key for preset in self.options_class.presets.values() for key in preset}
            preset_values = self.options_class(preset=value).to_dict()
            self.set_values({key: preset_values[key] for key in preset_keys})
        self._on_change()

    def mark_invalid_field(self, error: str) -> bool:
        """Outline only the first field that `error` names. Return whether it was not outlined before."""
        name = next((word for word in re.findall(r"(\w+)=", error) if word in self.names), None)
        previous_name, self.invalid_name = self.invalid_name, name
        return name not in (None, previous_name)

    def describe_field(self, name: str) -> dict[str, Any]:
        """Return the arguments of the macro `input`: a slider for `softbounds`, and by default a text box."""
        parameter, value = self.parameters[name], self.values[name]
        field = {"name": name, "label": parameter.label, "value": value, "doc": parameter.doc, "kind": "text"}
        if isinstance(parameter, param.Boolean):
            field["kind"] = "switch"
        elif isinstance(parameter, param.Selector):
            field["kind"] = "checkboxes" if isinstance(parameter, param.ListSelector) else "select"
            field["choices"] = {text: text for text in map(format_value, parameter.objects)}
        elif getattr(parameter, "softbounds", None) and not (parameter.allow_None or isinstance(value, str)):
            start, end = parameter.softbounds
            step = parameter.step or (1 if isinstance(parameter, param.Integer) else (end - start) / 100)
            start, end = self._slider_limits.get(name, (start, end))
            self._slider_limits[name] = limits = min(start, value), max(end, value)
            field |= {"kind": "range", "limits": (*limits, f"{step:g}")}
        return field | {"is_invalid": name == self.invalid_name}
