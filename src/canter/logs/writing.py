"""Writing steps as Parquet, `.npz` or a Minari data set, each with its spaces."""

import os
import re
import shutil
import zipfile
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib import format as npy

from canter.core.errors import SettingError, StorageError
from canter.core.spaces import assemble, dotted
from canter.core.spec import Spec
from canter.core.trees import joined, rows_of
from canter.core.types import Trajectory
from canter.io.files import PARTIAL, replacing
from canter.logs import minari
from canter.logs.source import MANIFEST, library, manifest_of
from canter.replay.dataset import EPISODE, TIME
from canter.replay.store import Store

Table = dict[str, Any]  # a log table's columns; those of a Dict or Tuple space are nested like it
Writer = Callable[[Path, Spec, Iterable[Table]], None]
COPIED_BYTES = 2**24


def as_table(spec: Spec, steps: Trajectory) -> Table:
    def raw(obs: dict[str, np.ndarray]) -> Any:
        fields = spec.obs.decode_fields(obs)
        return assemble(spec.obs.space, lambda path: fields[dotted(path) or "obs"])

    table = {
        "episode": steps.extras[EPISODE],
        "step": steps.extras[TIME],
        "obs": raw(steps.obs),
        "action": spec.actions.decode(steps.action),
        "reward": steps.reward,
        "terminated": steps.terminated,
        "truncated": steps.truncated,
        "next_obs": raw(steps.next_obs),
    }
    if "log_prob" in steps.extras:
        digits, exponent = np.frexp(np.exp(steps.extras["log_prob"], dtype=float))
        table["action_prob"] = np.ldexp(np.float64(np.float32(digits)), exponent)  # 0.5 stays 0.5
    return table


def writer_for(out: str | os.PathLike[str]) -> tuple[Path, Writer]:
    """Where a log of this name goes, and what writes it. None is ever overwritten."""
    path = Path(out).expanduser()
    writer = {".parquet": _parquet, ".npz": _npz}.get(path.suffix.lower())
    if writer is None:
        if not re.fullmatch(r"[-\w]+-v\d+", path.name):
            raise SettingError(
                f"{out} must end in .parquet or .npz, or for a Minari data set be a folder "
                "that is named like mine-v0."
            )
        writer = _minari
    if path.exists():
        raise StorageError(f"{out} exists, and a log is never overwritten. Choose another name.")
    library("minari" if writer is _minari else "pyarrow")
    return path, writer


def _parquet(path: Path, spec: Spec, tables: Iterable[Table]) -> None:
    """An array is a flat list, and a Dict or Tuple is a struct."""
    arrow = library("pyarrow")

    def column(x: Any) -> Any:
        if isinstance(x, dict | tuple):
            keys, parts = zip(*_items(x), strict=True)
            return arrow.StructArray.from_arrays([*map(column, parts)], keys)
        flat = arrow.array(x.ravel())
        ends = np.arange(len(x) + 1, dtype=np.int32) * x[0].size
        return arrow.ListArray.from_arrays(ends, flat) if x.ndim > 1 else flat

    about = {MANIFEST: manifest_of(spec)}
    parts = (arrow.table({n: column(x) for n, x in t.items()}, metadata=about) for t in tables)
    with replacing(path) as file:
        first, parquet = next(parts), library("pyarrow.parquet")
        with parquet.ParquetWriter(file, first.schema, compression="zstd") as out:
            for part in chain([first], parts):
                out.write_table(part)


def _npz(path: Path, spec: Spec, tables: Iterable[Table]) -> None:
    """An archive takes one array after another, so each waits on disk until it is whole."""
    stores: dict[str, Store] = defaultdict(Store)
    with replacing(path) as file, zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED, True, 1) as out:
        for name, x in chain.from_iterable(map(_flat, tables)):
            stores[name].append({"x": x})
        with out.open(f"{MANIFEST}.npy", "w") as member:
            npy.write_array(member, np.array([manifest_of(spec)]))
        for name, store in stores.items():
            kind, rows = store.layout["x"], max(COPIED_BYTES // store.layout.itemsize, 1)
            header = {"descr": kind.base.str, "fortran_order": False}
            with out.open(f"{name}.npy", "w", force_zip64=True) as member:
                npy.write_array_header_1_0(member, header | {"shape": (len(store), *kind.shape)})
                for start in range(0, len(store), rows):
                    member.write(store.read(start, start + rows)["x"].tobytes())


def _minari(path: Path, spec: Spec, tables: Iterable[Table]) -> None:
    """Minari has no field for probabilities, so they are an info. The first is the reset's."""
    package, storage = library("minari"), library("minari.dataset.minari_storage").MinariStorage
    place, home = path.absolute(), minari.home().absolute()
    name = place.relative_to(home).as_posix() if place.is_relative_to(home) else path.name

    def buffer(rows: Table) -> Any:
        chances = {n: np.append(1.0, rows[n]) for n in rows.keys() & {"action_prob"}}
        return library("minari.data_collector").EpisodeBuffer(
            observations=joined([rows["obs"], rows_of(rows["next_obs"], slice(-1, None))]),
            actions=rows["action"],
            **{theirs: rows[role] for role, theirs in minari.FLAGS.items()},
            infos=chances,
        )

    partial = place.with_name(path.name + PARTIAL)
    try:
        shutil.rmtree(partial, ignore_errors=True)
        partial.mkdir(parents=True)
        out = storage.new(partial / "data", spec.obs.space, spec.actions.space, jpeg_encoding=False)
        out.update_episodes(map(buffer, _episodes(tables)))
        about = {"dataset_id": name, "minari_version": package.__version__}
        out.update_metadata(about | {MANIFEST: manifest_of(spec)})
        partial.rename(place)
    except OSError as error:
        raise StorageError(
            f"Cannot write {path}: {error.strerror}. Choose another place."
        ) from None
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _episodes(tables: Iterable[Table]) -> Iterator[Table]:
    waiting: list[Table] = []
    for table in tables:
        starts = [0, *np.flatnonzero(table["step"][1:] == 0) + 1]
        for start, stop in zip(starts, [*starts[1:], None], strict=True):
            if waiting and table["step"][start] == 0:
                yield joined(waiting)
                waiting = []
            waiting.append(rows_of(table, slice(start, stop)))
    yield joined(waiting)


def _items(nest: dict[str, Any] | tuple[Any, ...]) -> list[tuple[str, Any]]:
    return [(str(k), x) for k, x in (nest.items() if isinstance(nest, dict) else enumerate(nest))]


def _flat(nest: Any, prefix: str = "") -> Iterator[tuple[str, np.ndarray]]:
    for key, x in _items(nest):
        yield from (
            _flat(x, f"{prefix}{key}/") if isinstance(x, dict | tuple) else [(prefix + key, x)]
        )
