"""Finding runs, reading them, and sorting them into groups of seeds."""

import json
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from canter.catalogue import METHODS
from canter.config import flat_settings
from canter.core.errors import StorageError
from canter.io.files import Damaged, read_arrays, read_manifest
from canter.io.folder import Folder
from canter.options import INCIDENTAL, Options

MARKS = {"run.json", "metrics.jsonl", "policy.safetensors", "checkpoints"}
LONGEST_LABEL = 60


@dataclass(frozen=True)
class Record:
    path: Path
    name: str
    settings: dict[str, Any]  # flat
    rows: list[dict[str, float]]
    times: dict[str, float]
    parameters: int
    state: str  # finished, unfinished, or stopped and why

    @property
    def home(self) -> str:
        """The name of what one call trained."""
        return re.sub(r"/seed-\d+$", "", self.name)

    def curve(self, x: str, y: str) -> np.ndarray:
        return np.array([(row[x], row[y]) for row in self.rows if y in row]).reshape(-1, 2).T

    def last(self, key: str) -> float | None:
        return next((row[key] for row in reversed(self.rows) if key in row), None)


@dataclass(frozen=True)
class Group:
    """Runs that differ in their seed alone."""

    label: str
    runs: list[Record]

    @property
    def settings(self) -> dict[str, Any]:
        return {n: x for n, x in self.runs[0].settings.items() if n not in INCIDENTAL}

    def scores(self, key: str) -> list[Any]:
        return [run.last(key) for run in self.runs]


def gather(places: Iterable[Path]) -> tuple[list[Record], dict[str, str]]:
    """The sound runs in or under some folders, and why each other one is skipped."""
    found: dict[Path, str] = {}
    skipped = {}
    for place in places:
        paths = list(_runs_under(place.expanduser()))
        for path in paths:
            found.setdefault(path.resolve(), str(path))
        if not paths:
            skipped[str(place)] = "It holds no run." if place.exists() else "It does not exist."
    homes = [path.parent if _is_seed(path) else path for path in found]
    records, root = [], os.path.commonpath([home.parent for home in homes] or [Path()])
    for path, given in found.items():
        try:
            records.append(_read(Folder(path), path.relative_to(root).as_posix()))
        except StorageError as error:
            cause = error.cause if isinstance(error, Damaged) else str(error)
            skipped[given] = cause.replace(f"{path}{os.sep}", "")
    return records, skipped


def groups_of(records: Sequence[Record]) -> list[Group]:
    """Of one task. A seed that is there twice is no second sample, so those runs stay apart."""

    def essence(run: Record) -> str:
        return json.dumps([Group("", [run]).settings, run.state == "unfinished"], sort_keys=True)

    sets = []
    for runs in _split(records, essence):
        repeats = len({run.settings["seed"] for run in runs}) < len(runs)
        for part in _split(runs, lambda run: run.home) if repeats else [runs]:
            again = len({run.settings["seed"] for run in part}) < len(part)
            sets += [Group("", [run]) for run in part] if again else [Group("", part)]
    labelled = []
    for kin in _split(sets, lambda group: str(group.settings["method"])):
        names = differing(kin)
        for group in kin:
            parts = [f"{name}={shown(group.settings.get(name))}" for name in names]
            label = ", ".join([group.settings["method"], *parts])
            suffix = " (unfinished)" * (group.runs[0].state == "unfinished")
            labelled.append(
                Group((label if len(label) <= LONGEST_LABEL else "") + suffix, group.runs)
            )
    return [
        group if len(alike) == 1 and group.label[:1].strip() else _by_name(group)
        for alike in _split(labelled, lambda group: group.label)
        for group in alike
    ]


def differing(groups: Sequence[Group]) -> list[str]:
    """The settings with more than one value, among the methods that have them."""
    values: dict[str, set[str]] = defaultdict(set)
    tables = [group.settings for group in groups]
    for table in tables:
        for name, value in table.items():
            values[name].add(json.dumps(value))
    own = {name for name in values if name.startswith("env_kwargs.")}
    partial = {name for table in tables for name in own - table.keys()}
    return [name for name, seen in values.items() if len(seen) > 1 or name in partial]


def shown(value: Any) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(shown, value))}]"
    return "none" if value is None else str(value).replace(", until=1.0)", ")")


def _by_name(group: Group) -> Group:
    first = group.runs[0]
    name = first.name if len(group.runs) == 1 else first.home
    name = name if len(name) <= LONGEST_LABEL else f"…{name[-LONGEST_LABEL:]}"
    suffix = " (unfinished)" * (first.state == "unfinished")
    return Group(f"{first.settings['method']}: {name}{suffix}", group.runs)


def _split(items: Iterable[Any], key: Callable[[Any], str]) -> list[list[Any]]:
    parts = defaultdict(list)
    for item in items:
        parts[key(item)].append(item)
    return list(parts.values())


def _is_seed(path: Path) -> bool:
    return bool(re.fullmatch(r"seed-\d+", path.name))


def _runs_under(place: Path) -> Iterator[Path]:
    for folder, inner, files in os.walk(place):
        inner.sort(key=lambda name: (len(name), name))
        if MARKS.intersection([*inner, *files]) or _is_seed(Path(folder)):
            inner[:] = [name for name in inner if name not in ("checkpoints", "wandb")]
            yield Path(folder)


def _read(folder: Folder, name: str) -> Record:
    stored, (arrays, manifest) = folder.read_settings(), read_arrays(folder.policy_path())
    rows = folder.read_metrics()  # last, since a run in training logs before it saves
    saved = [read_manifest(folder.checkpoints.path(n)) for n in folder.checkpoints.steps()[-1:]]
    if not rows:
        raise StorageError("It has no metrics.")
    try:
        settings = _defaults(str(stored["method"])) | flat_settings(stored)
        times = {job: float(x) for one in saved for job, x in one.get("times", {}).items()}
        times = times or {"training": rows[-1]["seconds"]}
        moments = [(row["steps"], row["seconds"]) for row in rows]
        state = "finished" if rows[-1]["steps"] >= settings["steps"] else "unfinished"
        whole = moments == sorted(moments) and moments[-1][0] >= manifest["steps"]
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise StorageError(f"Its settings or metrics are not a run's ({error!r}).") from None
    if not whole:
        raise StorageError(
            f"metrics.jsonl does not lead up to step {manifest['steps']:,}, as saved."
        )
    state = f"stopped: {manifest['stopped']}" if manifest.get("stopped") else state
    weights = sum(x.size for key, x in arrays.items() if key.startswith("model."))
    return Record(folder.path, name, settings, rows, times, weights, state)


@cache
def _defaults(method: str) -> dict[str, Any]:
    """A run lacks the settings that came after it, and behaves as their defaults do."""
    agent = METHODS[method]().to_json() if method in METHODS else {}
    return {name: x for name, x in (agent | Options().to_json()).items() if name != "env_kwargs"}
