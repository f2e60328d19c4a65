"""A run's folder: its settings, metrics, checkpoints and policies."""

import itertools
import json
import logging
import math
import re
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

import filelock
import numpy as np

from canter.core.errors import StorageError
from canter.io.checkpoints import Checkpoint, Checkpoints
from canter.io.files import (
    Damaged,
    read_arrays,
    read_json,
    read_manifest,
    write_arrays,
    write_atomically,
    write_json,
    writing,
)

POLICY = "state.policy."  # where the policy lies among a checkpoint's arrays
LOCK = ".lock"

log = logging.getLogger("canter")


def fresh_path(label: str) -> Path:
    """Claim a new folder under `runs/`."""
    stem = (
        f"{re.sub(r'[^A-Za-z0-9]+', '-', label).strip('-')[:80]}-{time.strftime('%Y%m%d-%H%M%S')}"
    )
    for attempt in itertools.count(1):
        path = Path("runs", stem if attempt == 1 else f"{stem}-{attempt}")
        with writing(path):
            path.parent.mkdir(exist_ok=True)
            try:
                path.mkdir()
            except FileExistsError:
                continue
        break
    return path


def require_vacant(path: Path) -> None:
    """Refuse a place that holds a run, or anything that a run would write over."""
    ours = ("run.json", "metrics.jsonl", "checkpoints", "*.safetensors", "seed-*", "search.json")
    if path.is_file() or any(any(path.glob(pattern)) for pattern in ours):
        raise StorageError(
            f"{path} already holds a run or its files, which are never overwritten. "
            f"Choose another folder, or continue it with: canter resume {path}"
        )


class Folder:
    def __init__(self, path: Path) -> None:
        self.path = path.expanduser().absolute()  # a simulator may change the current folder
        self.checkpoints = Checkpoints(self.path / "checkpoints")
        self._settings, self._metrics = self.path / "run.json", self.path / "metrics.jsonl"
        self._open_metrics: BinaryIO | None = None
        self._is_logging = False

    def is_run(self) -> bool:
        return self._settings.exists()

    def members(self) -> list[Folder]:
        """This run, or the runs of its seeds."""
        if self.is_run():
            return [self]
        found = [path.parent for path in self.path.glob("seed-*/run.json")]
        if not found:
            raise StorageError(f"{self.path} holds no run. Give a folder that training wrote.")
        return [Folder(path) for path in sorted(found, key=lambda p: (len(p.name), p.name))]

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Be the only writer. The lock goes with the process, however that ends."""
        lock = filelock.FileLock(self.path / LOCK, blocking=False, thread_local=False)
        with writing(self.path):
            self.path.mkdir(parents=True, exist_ok=True)
            try:
                lock.acquire()
            except filelock.Timeout:
                raise StorageError(f"{self.path} is being trained now. Stop that first.") from None
        try:
            yield
        finally:
            lock.release()

    def read_settings(self) -> dict[str, Any]:
        settings = read_json(self._settings)
        for key in {"method", "env", "agent", "addons", "options"} - settings.keys():
            raise Damaged(self._settings, f"it has no {key!r}")
        return settings

    def write_settings(self, settings: Mapping[str, Any]) -> None:
        write_json(self._settings, settings)

    def log(self, row: Mapping[str, float]) -> None:
        with writing(self._metrics), ExitStack() as stack:
            file = self._open_metrics or self._metrics.open("ab")
            if self._is_logging:
                self._open_metrics = file
            else:
                stack.push(file)
            file.write(json.dumps(row).encode() + b"\n")
            file.flush()

    @contextmanager
    def logging(self) -> Iterator[None]:
        """Keep the metrics open from the next row on. Opening them costs more than a row does."""
        self._is_logging = True
        try:
            yield
        finally:
            file, self._open_metrics, self._is_logging = self._open_metrics, None, False
            if file:
                with suppress(OSError):  # any row that is not flushed has raised already
                    file.close()

    def read_metrics(self) -> list[dict[str, float]]:
        """Every whole row. Lines of the same step are one row. A crash can leave half a line."""
        lines = self._metrics.read_bytes().split(b"\n") if self._metrics.exists() else [b""]
        lines = lines if lines[-1].rstrip().endswith(b"}") else lines[:-1]
        rows: dict[float, dict[str, float]] = {}
        for number, line in enumerate(lines, 1):
            try:
                if line.strip():
                    row = json.loads(line)
                    if not all(map(math.isfinite, row.values())):
                        raise ValueError
                    rows.setdefault(row["steps"], {}).update(row)
            except ValueError, TypeError, KeyError, AttributeError, OverflowError:
                raise Damaged(self._metrics, f"line {number} is not a row of numbers") from None
        return list(rows.values())

    def rewind(self, steps: int) -> list[dict[str, float]]:
        """Drop the rows and videos that lie beyond a checkpoint, since they will be made again."""
        rows = [row for row in self.read_metrics() if row["steps"] <= steps]
        write_atomically(self._metrics, "".join(json.dumps(row) + "\n" for row in rows).encode())
        for video in self.videos():
            if int(video.stem) > steps:
                video.unlink()
        return rows

    def video_path(self, steps: int) -> Path:
        return self.path / "videos" / f"{steps:012d}.gif"

    def videos(self) -> list[Path]:
        return sorted(self.path.glob(f"videos/{'[0-9]' * 12}.gif"))

    def policy_path(self, best: bool = False) -> Path:
        return self.path / ("best.safetensors" if best else "policy.safetensors")

    def save(self, arrays: Mapping[str, Any], manifest: Mapping[str, Any], keep: int) -> None:
        """Write a checkpoint and its policy, and only then delete what they replace."""
        steps, best = manifest["steps"], manifest["best"]["steps"]
        self.checkpoints.write(steps, arrays, manifest)
        self.write_policy(arrays, manifest)
        recent = [step for step in self.checkpoints.steps() if step <= steps][-keep:]
        self.checkpoints.keep_only([*recent, best])

    def write_policy(
        self, arrays: Mapping[str, Any], manifest: Mapping[str, Any], best_only: bool = False
    ) -> None:
        keys = "method", "agent", "addons", "spec", "steps", "stopped"
        about = {key: manifest[key] for key in keys if key in manifest}
        if best_only or manifest["best"]["steps"] == manifest["steps"]:
            write_arrays(self.policy_path(best=True), policy_part(arrays), about)
        if not best_only:
            write_arrays(self.policy_path(), policy_part(arrays), about)


def policy_part(arrays: Mapping[str, Any]) -> dict[str, Any]:
    return {name.removeprefix(POLICY): x for name, x in arrays.items() if name.startswith(POLICY)}


def read_policy(path: Path, best: bool = False) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
    """The policy of a run's folder, of a policy file or of a checkpoint."""
    path = path.expanduser()
    if not path.is_file():
        folder = Folder(path)
        if not folder.policy_path(best).exists():
            members = folder.members()
            if members[0].path != folder.path:
                raise StorageError(f"{path} holds several seeds. Give one, as {members[0].path}.")
            raise StorageError(
                f"{folder.policy_path(best)} is missing. Resume the run to write it."
            )
        path = folder.policy_path(best)
    if "large" not in read_manifest(path):
        return read_arrays(path)
    arrays, manifest = Checkpoints(path.parent).read(path, POLICY)
    return policy_part(arrays), manifest


def newest_checkpoints(folders: Sequence[Folder]) -> list[Checkpoint]:
    """Each folder's checkpoint at the last step where all have a sound one. Empty if none began."""
    shared = set.intersection(*(set(folder.checkpoints.steps()) for folder in folders))
    for steps in sorted(shared, reverse=True):
        try:
            return [f.checkpoints.read(f.checkpoints.path(steps)) for f in folders]
        except Damaged as error:
            if steps == min(shared):
                raise
            log.warning("%s Going back to the checkpoint before it.", error.cause)
    if any(folder.read_metrics() for folder in folders):
        raise StorageError(
            f"{folders[0].path} has no checkpoint to resume from. Start a new run from its "
            "weights with init_from."
        )
    return []
