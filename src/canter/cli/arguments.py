"""From parsed flags to settings."""

from argparse import Namespace
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from canter.config import flatten
from canter.core.errors import SettingError
from canter.core.parsing import literal

Result = tuple[dict[str, Any], str, int]  # a command's JSON object, text and exit status


def pairs_of(flag: str, given: Iterable[str], example: str) -> Iterator[tuple[str, str]]:
    for pair in given:
        name, equals, value = pair.partition("=")
        if not equals:
            raise SettingError(f"{flag} takes NAME=VALUE, as in {flag} {example}, not {pair!r}.")
        yield name.strip(), value


def settings_of(args: Namespace, *flags: str) -> dict[str, Any]:
    """Settings stay text, for their declared types to read. An environment's have no such types."""
    settings = {}
    for name, value in pairs_of("--set", args.set, "gamma=0.98"):
        (name,) = flatten({name: value})
        settings[name] = literal(value) if name.startswith("env_kwargs.") else value
    for role, name in pairs_of("--column", getattr(args, "column", None) or (), "reward=profit"):
        settings[f"columns.{role}"] = name
    given = {flag: getattr(args, flag) for flag in flags if getattr(args, flag) is not None}
    for name in given.keys() & settings.keys():
        raise SettingError(f"{name} is set twice, by its flag and by --set. Keep one.")
    return settings | given


def from_here(path: Path) -> Path:
    return path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path
