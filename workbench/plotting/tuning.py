"""Faster Bokeh models, for the app and reports. A user's process is left as it is.

Bokeh 3.9 visits every property of a model to create, traverse or serialise it, and copies and validates a
default at each read. These replacements visit only the properties that have a value, and give the same JSON.
"""

from functools import cache
from typing import Any

from bokeh.core.has_props import HasProps
from bokeh.core.property.descriptors import PropertyDescriptor
from bokeh.core.property.singletons import Intrinsic, Undefined
from bokeh.core.property.wrappers import PropertyValueContainer
from bokeh.model import util as traversal

_IMMUTABLE_TYPES = type(None), bool, int, float, str
_compute_default = PropertyDescriptor._get_default
_compute_all_values = HasProps.properties_with_values
_defaults: dict[tuple[type, str], Any] = {}


def _get_themed_values(model: Any) -> dict[str, Any] | None:
    return vars(model).get("__themed_values__")


def _get_default(descriptor: Any, model: Any) -> Any:
    if descriptor.name in (_get_themed_values(model) or ()):
        return _compute_default(descriptor, model)
    if (key := (type(model), descriptor.name)) in _defaults:
        return _defaults[key]
    default = _compute_default(descriptor, model)
    if isinstance(default, _IMMUTABLE_TYPES) and not descriptor.has_unstable_default(model):
        _defaults[key] = default
    return default


def _has_empty_default(descriptor: Any, model_type: Any) -> bool:
    default = model_type._overridden_defaults().get(descriptor.name, descriptor.property._default)
    is_empty = isinstance(default, list | dict | set) and not default
    return is_empty and isinstance(descriptor.property.wrap(default), PropertyValueContainer)


@cache
def _list_eager_defaults(model_type: Any) -> list[Any]:
    """Return the descriptors whose defaults are serialised. An empty container is created when it is read."""
    descriptors = map(model_type.lookup, model_type.properties())
    return [
        d for d in descriptors if d.has_unstable_default(model_type) and not _has_empty_default(d, model_type)
    ]


def _initialize(model: Any, **properties: Any) -> None:
    super(HasProps, model).__init__()
    vars(model).update(_property_values={}, _unstable_default_values={}, _unstable_themed_values={})
    for name, value in properties.items():
        if value is not Undefined and value is not Intrinsic:
            setattr(model, name, value)
    for descriptor in _list_eager_defaults(model.__class__):
        if descriptor.name not in properties:
            descriptor._get(model)
    model._initialized = True


def _list_set_properties(model: Any) -> dict[str, Any]:
    return model._unstable_default_values | model._property_values | (_get_themed_values(model) or {})


def _visit_references(value: Any, visitor: Any) -> None:
    if not isinstance(value, HasProps):
        traversal.visit_value_and_its_immediate_references(value, visitor)
        return
    names = _list_set_properties(value)
    for name in value.properties_with_refs():
        if name in names:
            traversal.visit_value_and_its_immediate_references(getattr(value, name), visitor)


def _get_values(model: Any, *, include_defaults: bool = True, **options: Any) -> dict[str, Any]:
    if include_defaults or options:
        return _compute_all_values(model, include_defaults=include_defaults, **options)
    names, values = _list_set_properties(model), {}
    defaults = model._unstable_default_values.keys() - (_get_themed_values(model) or {}).keys()
    for name in model.properties(_with_props=True):
        if name in names and (descriptor := model.lookup(name)).serialized:
            value = descriptor.get_value(model)
            if not (name in defaults and isinstance(value, PropertyValueContainer)):
                values[name] = value
    return values


@cache
def tune_bokeh() -> None:
    get_overridden_defaults: Any = cache(HasProps._overridden_defaults.__func__)
    replacements = {
        "__init__": _initialize,
        "themed_values": _get_themed_values,
        "properties_with_values": _get_values,
        "_overridden_defaults": classmethod(get_overridden_defaults),
    }
    for name, replacement in replacements.items():
        setattr(HasProps, name, replacement)
    PropertyDescriptor._get_default = _get_default
    traversal.visit_immediate_value_references = _visit_references
