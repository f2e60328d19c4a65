"""Writing files so that a crash leaves the old one or the new one, and reading them back."""

import json
import os
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from canter.core.errors import StorageError
from canter.version import __version__

FORMAT = 1
PARTIAL = ".partial"


class Damaged(StorageError):
    def __init__(self, path: Path, cause: object) -> None:
        self.cause = f"{path} is cut off, damaged or not canter's ({cause})."
        super().__init__(f"{self.cause} Use another copy or checkpoint.")


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StorageError(
            f"Cannot write {path}: {error.strerror}. What was saved before is intact: "
            "make room or choose another folder, then resume."
        ) from None


def write_atomically(path: Path, data: bytes) -> None:
    partial = path.with_name(path.name + PARTIAL)
    with writing(path):
        try:
            with partial.open("wb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


def write_output(path: Path, data: bytes) -> None:
    """A file that the user asked for, in a folder that is made if need be."""
    with replacing(path) as file:
        file.write(data)


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """An open file that takes the place of `path` once it is whole."""
    path = path.expanduser()
    partial = path.with_name(path.name + PARTIAL)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with partial.open("wb") as file:
                yield file
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise StorageError(
            f"Cannot write {path}: {error.strerror}. Choose another place."
        ) from None


def stamped(manifest: Mapping[str, Any]) -> dict[str, Any]:
    return {**manifest, "format": FORMAT, "canter": __version__}


def parse_manifest(path: Path, text: str | bytes) -> dict[str, Any]:
    try:
        manifest = json.loads(text)
        newer = manifest["format"] > FORMAT
    except (ValueError, KeyError, TypeError) as error:
        raise Damaged(path, error) from None
    if newer:
        raise StorageError(
            f"{path} has format {manifest['format']}, and this canter reads up to {FORMAT}. "
            "Upgrade canter."
        )
    return manifest


def read_json(path: Path) -> dict[str, Any]:
    try:
        return parse_manifest(path, path.read_bytes())
    except OSError as error:
        raise Damaged(path, error.strerror) from None


def write_json(path: Path, data: Mapping[str, Any]) -> None:
    write_atomically(path, json.dumps(stamped(data), indent=1).encode() + b"\n")


def write_arrays(path: Path, arrays: Mapping[str, Any], manifest: Mapping[str, Any]) -> None:
    """A safetensors file, with a JSON manifest and a checksum in its header."""
    plain = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    header = json.dumps(stamped({**manifest, "crc32": _checksum(plain)}))
    write_atomically(path, save(plain, {"canter": header}))


def read_manifest(path: Path) -> dict[str, Any]:
    with _opened(path) as file:
        return parse_manifest(path, (file.metadata() or {}).get("canter", "{}"))


def read_arrays(path: Path) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
    with _opened(path) as file:
        manifest = parse_manifest(path, (file.metadata() or {}).get("canter", "{}"))
        arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    if _checksum(arrays) != manifest.get("crc32"):
        raise Damaged(path, "its checksum is wrong")
    return arrays, manifest


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, framework="numpy") as file:
            yield file
    except (SafetensorError, OSError) as error:
        raise Damaged(path, error) from None


def _checksum(arrays: Mapping[str, np.ndarray]) -> int:
    checksum = 0
    for name in sorted(arrays):
        checksum = zlib.crc32(arrays[name].reshape(-1).view(np.uint8).data, checksum)
    return checksum
