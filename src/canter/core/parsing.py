"""Turning what people type, in flags and files, into values of a declared type."""

import ast
import math
import numbers
import os
import re
import reprlib
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

import numpy as np

from canter.core.code import resolve
from canter.core.curves import CURVES, Curve
from canter.core.errors import CanterError, SettingError, unknown

WORDS = {"true": True, "yes": True, "false": False, "no": False, "none": None, "null": None}
UNREADABLE = (ValueError, SyntaxError, TypeError, MemoryError, RecursionError)


@dataclass(frozen=True)
class Range:
    """The numbers that a setting allows, ends included. Goes in `Annotated[...]`."""

    low: float
    high: float = math.inf

    def __str__(self) -> str:
        if self.high < math.inf:
            return f"from {self.low} to {self.high}"
        return "above 0" if 0 < self.low < 1e-30 else f"of at least {self.low}"


def literal(text: str) -> Any:
    """A Python literal, or a word such as `true`, or else the text itself."""
    text = text.strip()
    with suppress(*UNREADABLE):
        return ast.literal_eval(text)
    return WORDS.get(text.lower(), text)


def plain_name(text: object) -> str:
    """A name without the differences of case and hyphens that people type."""
    return str(text).strip().lower().replace("-", "_")


def split_items(text: str) -> list[str]:
    """The parts between commas, but for commas inside brackets or quotes."""
    items, depth = [""], 0
    for letter in re.findall(r"""'[^']*'|"[^"]*"|.""", text, re.DOTALL):
        depth += (letter in "([{") - (letter in ")]}")
        if letter == "," and not depth:
            items.append("")
        else:
            items[-1] += letter
    return [item.strip() for item in items if item.strip()]


def listed(given: Any) -> list[Any]:
    """Items, from a list, from one alone, or from text with commas."""
    if isinstance(given, str):
        items = split_items(given.strip().removeprefix("[").removesuffix("]"))
        return [item.strip("'\"") for item in items if item.lower() not in ("none", "null", "()")]
    return [] if given is None else list(given) if isinstance(given, list | tuple) else [given]


def parse_call(text: str) -> tuple[str, list[Any], dict[str, Any]]:
    """Split `name` or `name(1, key=2)` into the name and its literal arguments."""
    name, bracket, rest = text.partition("(")
    if not bracket:
        return name.strip(), [], {}
    with suppress(*UNREADABLE):
        if rest.rstrip().endswith(")"):
            items = split_items(rest.rstrip()[:-1])
            pairs = [re.fullmatch(r"(\w+)\s*=(.+)", item, re.DOTALL) for item in items]
            plain = [ast.literal_eval(x) for x, pair in zip(items, pairs, strict=True) if not pair]
            return name.strip(), plain, {pair[1]: literal(pair[2]) for pair in pairs if pair}
    raise SettingError(f"Cannot read {reprlib.repr(text)}. Write it as name(value, key=value).")


def coerce(name: str, value: Any, hint: Any) -> Any:
    """`value` as the type `hint`, or an error that says what the setting `name` takes."""
    try:
        return _convert(value, hint)
    except CanterError:
        raise
    except ValueError, TypeError, OverflowError:
        pass
    bare = get_args(hint)[0] if get_origin(hint) is Annotated else hint
    if get_origin(bare) is Literal and isinstance(value, str):
        raise unknown(name, value, map(str, get_args(bare)))
    raise SettingError(f"{name} must be {_describe(hint)}, not {reprlib.repr(value)}.")


def _convert(value: Any, hint: Any) -> Any:
    origin, args = get_origin(hint), get_args(hint)
    if origin is Annotated:
        return _within(_convert(value, args[0]), args[1:])
    if origin in (Union, UnionType):
        for option in sorted(args, key=lambda option: option is not NoneType):
            try:
                return _convert(value, option)
            except CanterError:
                raise
            except ValueError, TypeError:
                continue
        raise ValueError
    if origin is Callable and isinstance(value, str) and ":" in value:
        value = resolve(value.strip())
    if hint is str and isinstance(value, os.PathLike):
        value = os.fspath(value)
    if hint is Any or (hint is str and isinstance(value, str)):
        return value
    if isinstance(value, str):
        value = _curve(value) if hint is Curve else literal(value)
    if origin is Literal:
        return args[args.index(value.lower() if isinstance(value, str) else value)]
    if origin is tuple:
        return _tuple(value, args)
    if hint in (int, float):
        return _number(value, hint)
    if origin is dict and isinstance(value, Mapping):
        return dict(value)
    if not isinstance(value, origin or hint):
        raise TypeError
    return value


def _number(value: Any, kind: type) -> Any:
    if getattr(value, "shape", None) == ():
        value = value.item()
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not math.isfinite(value):
        raise TypeError
    if kind is int and int(float(value)) != float(value):
        raise ValueError
    return kind(value)


def _tuple(value: Any, args: tuple[Any, ...]) -> tuple[Any, ...]:
    if isinstance(value, str):
        value = [word.strip() for word in value.strip("[]()").split(",") if word.strip()]
    items = list(value) if isinstance(value, list | tuple | np.ndarray) else [value]
    hints = [args[0]] * len(items) if args[-1] is ... else args
    return tuple(_convert(item, hint) for item, hint in zip(items, hints, strict=True))


def _curve(text: str) -> Curve:
    if "(" not in text:
        raise ValueError
    name, args, named = parse_call(text)
    if name.lower() not in CURVES:
        raise unknown("schedule", name, CURVES)
    return CURVES[name.lower()](*args, **named)


def _within(value: Any, notes: tuple[Any, ...]) -> Any:
    for limit in notes:
        if isinstance(limit, Range):
            for number in value.extremes if isinstance(value, Curve) else [value]:
                if not limit.low <= _number(number, float) <= limit.high:
                    raise ValueError
    return value


def _describe(hint: Any) -> str:
    origin, args = get_origin(hint), get_args(hint)
    if origin is Annotated:
        limits = [str(note) for note in args[1:] if isinstance(note, Range)]
        first, _, others = _describe(args[0]).partition(", or ")
        return ", or ".join(filter(None, [" ".join([first, *limits]), others]))
    if origin in (Union, UnionType):
        return ", or ".join(map(_describe, args))
    if origin is Literal:
        return f"one of {', '.join(map(str, args))}"
    if origin is tuple:
        return f"a {'list' if args[-1] is ... else 'pair'}, each {_describe(args[0])}"
    names = {
        int: "a whole number",
        float: "a number",
        bool: "true or false",
        str: "text",
        NoneType: "None",
        dict: "a table of names and values",
        Callable: "a function (or module:name)",
        Curve: "a schedule such as linear(0.001, 0)",
    }
    return names.get(origin or hint, getattr(hint, "__name__", str(hint)))
