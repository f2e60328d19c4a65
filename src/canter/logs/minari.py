"""Minari data sets on this machine, in any of Minari's formats."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from canter.core.errors import DataError
from canter.core.spaces import dotted, pick, simple_spaces
from canter.core.spec import Spec
from canter.core.trees import joined
from canter.logs.columns import role_for
from canter.logs.source import MANIFEST, Chunk, Source, library, reading, spec_in

METADATA = "metadata.json"
FLAGS = {"reward": "rewards", "terminated": "terminations", "truncated": "truncations"}
KIND = "a Minari data set"


def home() -> Path:
    """Where Minari keeps data sets by their ids."""
    return Path(os.environ.get("MINARI_DATASETS_PATH", "~/.minari/datasets")).expanduser()


def data_folder(path: Path) -> Path | None:
    """That of the data set which `path` is, or is a file of."""
    places = [path / "data", path, *[path.parent] * (path.name in ("main_data.hdf5", METADATA))]
    return next((place for place in places if (place / METADATA).is_file()), None)


class Minari(Source):
    spec: Spec

    def __init__(self, label: str, folder: Path) -> None:
        module = library("minari.dataset.minari_storage")
        self.label = label
        with reading(label, KIND):
            about = module.MinariStorage.read_raw_metadata(folder)
            if not {"observation_space", "action_space"} <= about.keys():
                raise DataError(
                    f"{label} does not state its spaces, and finding them would run the code of "
                    f"the environment that it names. Add both to its {METADATA}."
                )
            self._storage = storage = module.MinariStorage.read(folder)
            spaces = storage.observation_space, storage.action_space
            self.spec = spec_in(about[MANIFEST], label) if MANIFEST in about else Spec(*spaces)
        images = any(module.is_image_space(part) for _, part in simple_spaces(spaces[0]))
        lossy = "Its frames were stored as JPEG, so they differ from those that were played."
        self.notes = [lossy] * (images and storage.jpeg_encoding)

    def chunks(self, size: float) -> Iterator[Chunk]:
        waiting, held = list[Chunk](), 0
        with reading(self.label, KIND):
            for episode in self._episodes():
                waiting.append(self._rows(episode))
                if (held := held + sum(x.nbytes for x in waiting[-1].values())) >= size:
                    yield joined(waiting)
                    waiting, held = [], 0
            yield from [joined(waiting)] if waiting else []

    def place(self, row: int) -> str:
        for episode in self._episodes():
            if row < len(episode["rewards"]):
                break
            row -= len(episode["rewards"])
        return f"row {row:,} (from 0) of episode {episode['id']}"

    def _episodes(self) -> Iterator[dict[str, Any]]:
        return self._storage.get_episodes(range(self._storage.total_episodes))

    def _rows(self, episode: dict[str, Any]) -> Chunk:
        """An episode has one more observation than it has steps."""
        count = len(episode["rewards"])
        rows = {role: np.reshape(episode[name], count) for role, name in FLAGS.items()}
        for path, _ in simple_spaces(self.spec.obs.space):
            role, frames = role_for("obs", dotted(path)), pick(episode["observations"], path)
            rows |= {role: frames[:-1], f"next_{role}": frames[1:]}
        for path, _ in simple_spaces(self.spec.actions.space):
            rows[role_for("action", dotted(path))] = pick(episode["actions"], path)
        if (chance := (episode["infos"] or {}).get("action_prob")) is not None:
            rows["action_prob"] = np.reshape(chance, -1)[-count:]  # the first info is the reset's
        if {len(x) for x in rows.values()} != {count}:
            raise ValueError(f"the arrays of episode {episode['id']} differ in length")
        return rows | {"episode": np.full(count, episode["id"])}
