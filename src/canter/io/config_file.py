"""Reading settings from a TOML, YAML or JSON file."""

import json
import re
import textwrap
import tomllib
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from canter.core.errors import SettingError
from canter.io.files import write_atomically

MOST_BYTES = 2**20


def read_config(path: Path) -> dict[str, Any]:
    parsers: dict[str, Callable[[str], Any]] = {
        ".toml": tomllib.loads,
        ".json": _json,
        ".yaml": _yaml,
        ".yml": _yaml,
    }
    if path.suffix.lower() not in parsers:
        raise SettingError(f"Cannot tell the format of {path}. Name it .toml, .yaml or .json.")
    try:
        with path.expanduser().open("rb") as file:
            data = file.read(MOST_BYTES + 1)
        if len(data) > MOST_BYTES:
            raise SettingError(f"{path} is larger than 1 MiB. Is it really a file of settings?")
        settings = parsers[path.suffix.lower()](data.decode("utf-8-sig"))
    except OSError as error:
        raise SettingError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise SettingError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except SettingError:
        raise
    except (ValueError, RecursionError) as error:
        raise SettingError(f"Cannot read {path}: {' '.join(str(error).split())}.") from None
    if not isinstance(settings, dict | None):
        raise SettingError(f"{path} must hold names and values, such as a gamma of 0.98.")
    return settings or {}


def write_config(path: Path, settings: Mapping[str, Any]) -> None:
    """As YAML. Code that has no name to import becomes a comment."""
    import yaml

    def lines(name: str, value: Any) -> str:
        text = yaml.safe_dump(
            {name: value}, default_flow_style=None if isinstance(value, list | dict) else False
        )
        if any(
            re.fullmatch("<.*>", str(x)) for x in (value if isinstance(value, list) else [value])
        ):
            return f"# Pass this again in Python:\n{textwrap.indent(text, '# ')}"
        return text

    write_atomically(path, "".join(lines(*item) for item in settings.items()).encode())


def _unique(pairs: Iterable[tuple[Any, Any]]) -> dict[Any, Any]:
    table: dict[Any, Any] = {}
    for name, value in pairs:
        if name in table:
            raise ValueError(f"it sets {name!r} twice")
        table[name] = value
    return table


def _json(text: str) -> Any:
    return json.loads(text, object_pairs_hook=_unique) if text.strip() else None


def _yaml(text: str) -> Any:
    import yaml

    class Loader(yaml.SafeLoader):
        def construct_mapping(self, node: Any, deep: bool = False) -> dict[Any, Any]:
            _unique((str(name.value), None) for name, _ in node.value)
            return super().construct_mapping(node, deep)

    # YAML 1.1 would take 1e-3 for text, for want of a dot.
    exponent = re.compile(r"^[-+]?\d+(\.\d*)?[eE][-+]?\d+$")
    Loader.add_implicit_resolver("tag:yaml.org,2002:float", exponent, list("-+0123456789"))
    try:
        # Aliases of aliases can unfold a small file into gigabytes.
        if sum(isinstance(event, yaml.AliasEvent) for event in yaml.parse(text)) > 20:
            raise ValueError("it has more than 20 aliases")
        return yaml.load(text, Loader)
    except yaml.YAMLError as error:
        raise ValueError(error) from None
