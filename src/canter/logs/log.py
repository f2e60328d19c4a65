"""A log: one or more files, read, checked and put in order."""

import os
import zlib
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from canter.core.errors import DataError, SettingError
from canter.core.parsing import coerce
from canter.core.settings import Positive
from canter.core.spec import FROM_LOG, Spec
from canter.core.trees import joined
from canter.core.types import Trajectory
from canter.logs import arrays, fitting, minari
from canter.logs.database import is_frame
from canter.logs.episodes import Episodes, Extent
from canter.logs.source import Source
from canter.logs.text import JsonLines, Separated
from canter.logs.typed import Frame, Parquet
from canter.logs.writing import as_table
from canter.replay.dataset import EPISODE, Dataset

USUAL_MEMORY = 0.25  # gigabytes
READERS: dict[str, Any] = {
    ".parquet .pq": lambda label, path, mapping: Parquet(label, [path], mapping),
    ".jsonl .ndjson .json": JsonLines,
    ".npz": arrays.npz,
    ".hdf5 .h5 .hdf": arrays.hdf5,
}
REFUSED = ".pkl .pickle .pt .pth .joblib .npy .xlsx .xls .ods .zip"


class Log:
    """Logged steps, in the order of their episodes. Printing it says what was found and dropped.

    Each file's episodes are its own, whatever their names.
    """

    def __init__(self, sources: Sequence[Source], memory: float) -> None:
        self.memory = memory * 1e9
        self._parts = [Episodes.of(source, self.memory) for source in sources]
        self.label = " and ".join(source.label for source in sources)
        self.counts: Counter[str] = sum((part.counts for part in self._parts), Counter())
        self.has_probabilities = all("log_prob" in part.extents for part in self._parts)

    def __len__(self) -> int:
        return sum(map(len, self._parts))

    def __str__(self) -> str:
        facts = self.facts
        ends = [f"{facts[n]:,} {n}" for n in ("terminated", "truncated", "unfinished") if facts[n]]
        episodes = f"{facts['episodes']:,} episode{'s' * (facts['episodes'] > 1)}"
        lines = [
            f"Read {facts['steps']:,} steps in {episodes} from {self.label}: "
            f"{', '.join(ends)}. Their mean return is {facts['mean_return']:.6g}."
        ]
        return "\n".join(lines + facts["notes"])

    @property
    def facts(self) -> dict[str, Any]:
        counts, several = self.counts, len(self._parts) > 1
        notes = [
            f"{part.source.label}: {note}" if several else note
            for part in self._parts
            for note in part.source.notes
        ]
        counted = {
            "dropped": "Steps dropped from training, since they have no next observation",
            "gaps": "Gaps in an episode's steps, across which nothing is joined",
            "jumps": "Episodes taken to end where next_obs is not the next row's obs",
        }
        notes += [f"{text}: {counts[name]:,}." for name, text in counted.items() if counts[name]]
        return {
            "steps": len(self),
            **{name: counts[name] for name in ("episodes", "terminated", "truncated", "dropped")},
            "unfinished": counts["episodes"] - counts["terminated"] - counts["truncated"],
            "mean_return": float(sum(p.total_reward for p in self._parts) / counts["episodes"]),
            "has_probabilities": self.has_probabilities,
            "checksum": zlib.crc32(
                repr([sorted(p.checksums.items()) for p in self._parts]).encode()
            ),
            "notes": notes,
        }

    @property
    def is_shuffled(self) -> bool:
        """Whether its rows are single transitions, from which no episode can be put together."""
        return 2 * self.counts["jumps"] > len(self) - self.counts["episodes"] + self.counts["jumps"]

    @cached_property
    def extents(self) -> dict[str, Extent]:
        extents = dict(self._parts[0].extents)
        for part in self._parts[1:]:
            for role in extents.keys() & part.extents.keys():
                if extents[role].low.shape == part.extents[role].low.shape:
                    extents[role] = extents[role].merged(part.extents[role])
        return extents

    def spec(self, action_range: tuple[float, float] | None = None) -> Spec:
        """The spaces that a file states, or else those that the values suggest."""
        if stated := next(filter(None, (part.source.spec for part in self._parts)), None):
            return stated
        actions = fitting.action_space_of(self.extents, action_range)
        return Spec(fitting.observation_space_of(self.extents), actions, origin=FROM_LOG)

    def dataset(self, spec: Spec) -> Dataset:
        """Its steps as those of a task. Raises DataError at a cell that does not fit."""
        readers = [fitting.encoder(part, spec) for part in self._parts]
        ends = np.cumsum([len(part) for part in self._parts]).tolist()
        earlier = np.cumsum([0, *(part.counts["episodes"] for part in self._parts)]).tolist()

        def parts(start: int, stop: int) -> Iterator[Trajectory]:
            for read, begin, end, offset in zip(readers, [0, *ends], ends, earlier, strict=False):
                if start < end and stop > begin:
                    steps = read(max(start - begin, 0), stop - begin)
                    steps.extras[EPISODE] = steps.extras[EPISODE] + offset
                    if not self.has_probabilities:
                        steps.extras.pop("log_prob", None)
                    yield steps

        return Dataset(spec, len(self), lambda *span: joined([*parts(*span)]), self.memory)

    def steps(self, start: int = 0, stop: int | None = None) -> dict[str, np.ndarray]:
        """Some rows, as arrays by the names of a log table's columns."""
        spec = self.spec()
        start, stop, _ = slice(start, stop).indices(len(self))
        if start >= stop:
            raise SettingError(f"The log has no rows from {start} to {stop}.")
        return as_table(spec, self.dataset(spec).read(start, stop))


def read_log(
    data: Any, columns: Mapping[str, Any] | None = None, data_memory: float = USUAL_MEMORY
) -> Log:
    """Read a file, a folder, a Minari id, a data frame or a dict of arrays, or a list of those.

    `columns` gives your own names, as in {"reward": "profit", "obs": ["price", "stock"]}.
    `data_memory` is the gigabytes that a log may take in memory. The rest stays on disk.
    """
    given = list(data) if isinstance(data, list | tuple) else [data]
    if len(given) == 1 and isinstance(given[0], Log):
        if columns:
            raise SettingError("This log has been read. Give columns to read_log.")
        return given[0]
    if not given:
        raise SettingError("No log was given. Pass a file, such as log.csv.")
    mapping = coerce("columns", columns or {}, dict[str, Any])
    return Log(
        [_source(one, mapping) for one in given], coerce("data_memory", data_memory, Positive)
    )


def _source(data: Any, mapping: Mapping[str, Any]) -> Source:
    if isinstance(data, Mapping):
        return arrays.in_memory(data, mapping)
    if is_frame(data):
        return Frame(data, mapping)
    if not isinstance(data, str | os.PathLike):
        raise SettingError(f"A log is a file, a data frame or arrays, not {type(data).__name__}.")
    label, path = os.fspath(data), Path(data).expanduser()
    if not path.exists() and not (path := minari.home() / label).is_dir():
        raise DataError(f"There is no file {label}, and no Minari data set of that id. Check it.")
    if folder := minari.data_folder(path):
        return minari.Minari(label, folder)
    if path.is_dir():
        parts = sorted(part for part in path.glob("*.parquet") if part.is_file())
        if not parts:
            raise DataError(f"{label} holds no Minari data set and no Parquet files. Give a file.")
        return Parquet(label, parts, mapping)
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    if suffix in REFUSED.split():
        raise DataError(f"canter reads no {suffix} files. Save {label} as CSV, Parquet or .npz.")
    reader = next((x for names, x in READERS.items() if suffix in names.split()), Separated)
    return reader(label, path, mapping)
