"""Checkpoints: a run's whole state as named arrays.

A large array is cut along its first axis into blocks, each stored under the hash of its content.
A replay changes in few blocks between checkpoints, and only those are written.
"""

import hashlib
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from canter.io.files import PARTIAL, Damaged, read_arrays, read_manifest, write_arrays, writing

BLOCK_BYTES = 2**22


class Checkpoint(NamedTuple):
    arrays: dict[str, np.ndarray]
    manifest: dict[str, Any]


class Checkpoints:
    def __init__(self, folder: Path) -> None:
        self.folder, self._blocks = folder, folder / "blocks"

    def path(self, steps: int) -> Path:
        return self.folder / f"{steps:012d}.safetensors"

    def steps(self) -> list[int]:
        names = (path.stem for path in self.folder.glob("*.safetensors"))
        return sorted(int(name) for name in names if name.isdecimal())

    def write(self, steps: int, arrays: Mapping[str, Any], manifest: Mapping[str, Any]) -> None:
        with writing(self._blocks):
            self._blocks.mkdir(parents=True, exist_ok=True)
        small, large = {}, {}
        for name, array in arrays.items():
            if array.nbytes <= BLOCK_BYTES:
                small[name] = array
                continue
            array = np.asarray(array, order="C")
            rows = max(BLOCK_BYTES // array[0].nbytes, 1)
            blocks = [self._write_block(array[i : i + rows]) for i in range(0, len(array), rows)]
            large[name] = {"shape": array.shape, "dtype": str(array.dtype), "blocks": blocks}
        write_arrays(self.path(steps), small, {**manifest, "large": large})

    def read(self, path: Path, prefix: str = "") -> Checkpoint:
        """A checkpoint's manifest, and its arrays whose names start with `prefix`."""
        arrays, manifest = read_arrays(path)
        for name, layout in manifest.get("large", {}).items():
            if name.startswith(prefix):
                arrays[name] = self._read_blocks(path, layout)
        arrays = {name: x for name, x in arrays.items() if name.startswith(prefix)}
        for name, length in manifest.get("lengths", {}).items():
            if name in arrays and len(start := arrays[name]) < length:
                arrays[name] = np.zeros((length, *start.shape[1:]), start.dtype)
                arrays[name][: len(start)] = start
        return Checkpoint(arrays, manifest)

    def keep_only(self, steps: Iterable[int]) -> None:
        """Delete every other checkpoint, and all blocks and unfinished files that none needs."""
        kept, needed, blocks = set(steps), set(), list(self._blocks.glob("*.*"))
        for step in self.steps():
            if step not in kept:
                self.path(step).unlink()
            elif blocks:
                with suppress(Damaged):
                    for layout in read_manifest(self.path(step))["large"].values():
                        needed.update(layout["blocks"])
        for path in [*blocks, *self.folder.glob(f"*{PARTIAL}")]:
            if path.stem not in needed:
                path.unlink()

    def _write_block(self, block: np.ndarray) -> str:
        data = block.reshape(-1).view(np.uint8)
        name = hashlib.sha256(data.data).hexdigest()[:32]
        if not (path := self._blocks / f"{name}.safetensors").exists():
            write_arrays(path, {"bytes": data}, {})
        return name

    def _read_blocks(self, path: Path, layout: dict[str, Any]) -> np.ndarray:
        array, end = np.empty(layout["shape"], layout["dtype"]), 0
        if array.dtype.hasobject:
            raise Damaged(path, "it holds Python objects")
        flat = array.reshape(-1).view(np.uint8)
        for name in layout["blocks"]:
            block = self._blocks / f"{Path(name).name}.safetensors"
            try:
                data = read_arrays(block)[0]["bytes"]
            except Damaged:
                if block.exists():  # set aside, or later checkpoints would rely on it too
                    block.replace(block.with_suffix(".damaged"))
                raise
            flat[end : end + len(data)], end = data, end + len(data)
        if end != len(flat):
            raise Damaged(path, "blocks are missing")
        return array
