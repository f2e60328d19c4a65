"""The base of every class that is its own configuration: agents, add-ons and run options."""

import dataclasses
import sys
from functools import cache
from types import NoneType
from typing import Annotated, Any, Self, dataclass_transform, get_type_hints

import jax
import numpy as np

from canter.core.code import CODE, reference, require_trust, resolve
from canter.core.curves import Curve
from canter.core.errors import unknown
from canter.core.parsing import Range, coerce

Count = Annotated[int, Range(1)]
Natural = Annotated[int, Range(0)]
Share = Annotated[float, Range(0, 1)]
Weight = Annotated[float, Range(0)]
Positive = Annotated[float, Range(sys.float_info.min)]
Scheduled = Annotated[float | Curve, Range(0)]

FIXED = "fixed"
"""In `Annotated[...]`, marks a setting that a resumed run cannot change."""


@dataclass_transform(frozen_default=True, kw_only_default=True)
class Settings:
    """Subclasses become frozen, checked dataclasses, and pytrees.

    Floats and curves are leaves and all else is static, so a sweep over floats is a `vmap`.
    """

    def __init_subclass__(cls) -> None:
        dataclasses.dataclass(cls, frozen=True, kw_only=True, init=False)
        jax.tree_util.register_pytree_node(cls, cls._flatten, cls._unflatten)

    def __init__(self, **given: Any) -> None:
        hints = self.hints()
        for name in given.keys() - hints.keys():
            raise unknown(f"{type(self).__name__} setting", name, hints)
        for field in dataclasses.fields(self):  # type: ignore[arg-type]
            make = field.default_factory
            default = field.default if make is dataclasses.MISSING else make()
            value = coerce(field.name, given.get(field.name, default), hints[field.name])
            object.__setattr__(self, field.name, value)

    @classmethod
    @cache
    def hints(cls) -> dict[str, Any]:
        """The type of each setting, by name."""
        hints = get_type_hints(cls, include_extras=True)
        return {field.name: hints[field.name] for field in dataclasses.fields(cls)}  # type: ignore[arg-type]

    @classmethod
    def fixed(cls) -> set[str]:
        return {n for n, hint in cls.hints().items() if FIXED in getattr(hint, "__metadata__", ())}

    def replace(self, **changes: Any) -> Self:
        """A copy with some settings changed."""
        return type(self)(**{**vars(self), **changes})

    def to_json(self) -> dict[str, Any]:
        """The settings as plain data. Code is written as `{"$code": "module:name"}`."""
        return {name: _to_json(value) for name, value in vars(self).items()}

    @classmethod
    def from_json(cls, data: dict[str, Any], trust: bool, given: dict[str, Any]) -> Self:
        """Settings from a file, whose code must be trusted, under those `given` by the user."""
        stored = {
            name: _from_json(value, name, "Callable" in str(cls.hints().get(name)), trust)
            for name, value in data.items()
            if name not in given
        }
        return cls(**stored, **given)

    def _flatten(self) -> tuple[list[Any], Any]:
        leaves = {name: value for name, value in vars(self).items() if _is_leaf(value)}
        static = tuple((name, value) for name, value in vars(self).items() if name not in leaves)
        return list(leaves.values()), (tuple(leaves), static)

    @classmethod
    def _unflatten(cls, layout: Any, leaves: Any) -> Self:
        self = object.__new__(cls)
        vars(self).update(layout[1], **dict(zip(layout[0], leaves, strict=True)))
        return self


def _is_leaf(value: Any) -> bool:
    # Whatever JAX put in a float's place (a tracer, a shape, a placeholder) is a leaf too.
    is_static = isinstance(value, int | str | tuple | dict | None) or callable(value)
    return isinstance(value, Curve) or not is_static


def _to_json(value: Any, typed: bool = True) -> Any:
    """Inside a dict, no declared type tells a tuple from a list, so there tuples are marked."""
    if isinstance(value, Curve):
        return str(value)
    if isinstance(value, np.generic):
        return value.item()
    if type(value) in (bool, int, float, str, NoneType):
        return value
    if type(value) in (tuple, list):
        items = [_to_json(item, typed) for item in value]
        return items if typed or isinstance(value, list) else {"$tuple": items}
    if type(value) is dict and all(isinstance(name, str) for name in value):
        return {name: _to_json(item, typed=False) for name, item in value.items()}
    return {CODE: reference(value)}


def _from_json(value: Any, name: str, takes_code: bool, trust: bool) -> Any:
    if takes_code and isinstance(value, str) and ":" in value:
        value = {CODE: value}
    if isinstance(value, list):
        return [_from_json(item, name, takes_code, trust) for item in value]
    if not isinstance(value, dict):
        return value
    if CODE in value:
        require_trust(value[CODE], name, trust)
        return resolve(value[CODE])
    items = {key: _from_json(item, name, takes_code, trust) for key, item in value.items()}
    return tuple(items["$tuple"]) if "$tuple" in items else items
