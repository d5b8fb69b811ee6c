"""Settings are declared once, with `param`. Options, widgets, URLs and sweeps all derive from them."""

import math
from numbers import Integral, Real
from typing import TYPE_CHECKING, Any, ClassVar, Self

import param

from workbench.core.errors import WorkbenchError, make_choice_error

if TYPE_CHECKING:
    import xarray as xr

_TRUE, _FALSE = ("true", "yes", "on", "1"), ("false", "no", "off", "0")


def format_value(value: Any) -> str:
    """Return `value` as it is typed in an option, a text box or a URL. `coerce_value` parses it."""
    if isinstance(value, list | tuple):
        return ",".join(map(format_value, value))
    return "auto" if value is None else str(value).lower() if isinstance(value, bool) else str(value)


def _parse_number(value: Any, is_integer: bool) -> Any:
    kind = "a whole number" if is_integer else "a finite number"
    if isinstance(value, str):
        try:
            value = int(value) if value.strip().lstrip("+-").isdecimal() else float(value)
        except ValueError:
            raise ValueError(kind) from None
    if isinstance(value, bool) or not isinstance(value, Real):
        raise ValueError(kind)
    if not isinstance(value, Integral) and not (math.isfinite(value) and (not is_integer or value % 1 == 0)):
        raise ValueError(kind)
    return int(value) if is_integer else float(value)  # type: ignore[call-overload]


def _validate_bounds(parameter: param.Number, value: float) -> float:
    (low, high), (includes_low, includes_high) = parameter.bounds or (None, None), parameter.inclusive_bounds
    if low is not None and (value < low or (value == low and not includes_low)):
        raise ValueError(f"{'at least' if includes_low else 'more than'} {low}")
    if high is not None and (value > high or (value == high and not includes_high)):
        raise ValueError(f"{'at most' if includes_high else 'less than'} {high}")
    return value


def _split_items(value: Any) -> list[Any]:
    if isinstance(value, str):
        return [item.strip() for item in value.split(",") if item.strip()]
    return list(value) if hasattr(value, "__iter__") else [value]


def _match_option(parameter: param.Selector, value: Any) -> Any:
    for option in parameter.objects:
        if format_value(option) == format_value(value):
            return option
    raise ValueError(f"one of {', '.join(map(format_value, parameter.objects))}")


def _convert_value(parameter: param.Parameter, value: Any) -> Any:
    if isinstance(parameter, param.ListSelector):
        return [_match_option(parameter, item) for item in _split_items(value)]
    if isinstance(parameter, param.Selector):
        return _match_option(parameter, value)
    if parameter.allow_None and (value is None or (isinstance(value, str) and value in ("", "auto"))):
        return None
    if isinstance(parameter, param.Boolean):
        if (text := str(value).lower()) not in _TRUE + _FALSE:
            raise ValueError("true or false")
        return text in _TRUE
    if isinstance(parameter, param.Number):
        return _validate_bounds(parameter, _parse_number(value, isinstance(parameter, param.Integer)))
    if isinstance(parameter, param.Tuple):
        if len(items := _split_items(value)) != parameter.length:
            raise ValueError(f"{parameter.length} numbers, separated by commas")
        is_integer = parameter.default is not None and all(
            isinstance(item, int) for item in parameter.default
        )
        return tuple(_parse_number(item, is_integer) for item in items)
    if isinstance(parameter, param.List):
        kind = parameter.item_type
        return [
            _parse_number(item, kind is int) if kind in (int, float) else str(item)
            for item in _split_items(value)
        ]
    if isinstance(parameter, param.String):
        return str(value)
    return value


def coerce_value(parameter: param.Parameter, value: Any) -> Any:
    """Convert a Python value, a JSON value or text to a valid value of `parameter`."""
    try:
        return _convert_value(parameter, value)
    except ValueError as error:
        raise WorkbenchError(f"{parameter.name}={value!r} must be {error}") from None


class Options(param.Parameterized):
    """A validated group of values. Forms omit a parameter with negative `precedence`."""

    primary_settings: ClassVar[tuple[str, ...]] = ()  # what a form shows unfolded
    presets: ClassVar[dict[str, dict[str, Any]]] = {}  # chosen by a parameter called `preset`

    def __init__(self, /, **values: Any) -> None:
        parameters = self.get_parameters()
        for name in values:
            if name not in parameters:
                raise make_choice_error("setting", name, parameters)
        values = {name: coerce_value(parameters[name], value) for name, value in values.items()}
        values = self.presets.get(values.get("preset", ""), {}) | values
        try:  # param validates each keyword slowly
            super().__init__(**{name: v for name, v in values.items() if v is not parameters[name].default})
        except ValueError as error:
            raise WorkbenchError(str(error)) from None
        self.validate()

    @classmethod
    def get_parameters(cls) -> dict[str, param.Parameter]:
        """Return the parameters by name, a subclass's own first."""
        parameters = cls.param.objects(instance=False)
        names = (name for base in cls.__mro__ for name in vars(base) if name in parameters and name != "name")
        return {name: parameters[name] for name in names}

    def validate(self) -> None:
        """Raise `WorkbenchError` for values that are valid alone but not together."""

    def to_dict(self) -> dict[str, Any]:
        """Return every value by name."""
        return {name: getattr(self, name) for name in self.get_parameters()}

    def get_overrides(self) -> dict[str, Any]:
        """Return the values that differ from their defaults."""
        parameters = self.get_parameters()
        return {name: value for name, value in self.to_dict().items() if value != parameters[name].default}

    def replace(self, /, **changes: Any) -> Self:
        """Return a copy with `changes` applied."""
        return type(self)(**(self.to_dict() | changes))


class StudySettings(Options):
    """The base class of a study's settings, which are `param` parameters with a default, bounds and a doc.

    Command-line options, widgets, URLs and sweeps derive from them. A number with ``softbounds`` gets a
    slider. Override ``validate`` to reject combinations of values.

    Parameters
    ----------
    **values
        Settings by name, as Python values or as text.

    Attributes
    ----------
    primary_settings : tuple of str
        The settings that a page shows unfolded.
    presets : dict
        Groups of values, chosen by a selector called ``preset``.
    runs_in_kernel : bool
        Whether pages send fits to a Jupyter kernel by default.
    uses_gpu : bool
        Whether ``device`` can be a GPU.
    device_check : tuple of dict
        Small and large settings for the default example, which ``workbench kernels check`` times.
    memory_setting : str or None
        The setting that an out-of-memory error advises lowering.
    """

    runs_in_kernel: ClassVar[bool] = False
    uses_gpu: ClassVar[bool] = False
    device_check: ClassVar[tuple[dict[str, Any], ...]] = ({},)
    memory_setting: ClassVar[str | None] = None

    seed = param.Integer(0, bounds=(0, 2**32 - 1), doc="Every random draw derives from this.")
    device = param.String("auto", doc="The compute device: auto, cpu, cuda or cuda:N.")

    def estimate_cpu_seconds(self, recording: "xr.Dataset | None") -> float:
        """Return the approximate time on one core. ``device="auto"`` takes a GPU only if it is long."""
        return math.inf


class ScreenedSettings(StudySettings):
    """The settings of a study that accepts missing values, and so receives artefacts as NaN."""

    screen_artefacts = param.Boolean(True, doc="Treat isolated gross outliers, such as -9999, as missing.")
