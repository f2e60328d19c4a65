"""Pictures of real frames against a model's."""

import io
from collections.abc import Sequence
from typing import Any

import numpy as np
import PIL.Image
import PIL.ImageDraw

from canter.core.images import Image

SIDE, GAP, MARGIN = 128, 4, 48  # pixels


def as_rgb(image: Image, frames: Any) -> np.ndarray:
    """The newest of each stack of float frames, as bytes."""
    newest = np.asarray(frames)[..., -image.colours :]
    return np.broadcast_to(np.round(255 * newest).astype(np.uint8), (*newest.shape[:-1], 3))


def sheet(image: Image, pairs: Sequence[tuple[Any, Any]]) -> bytes:
    """A PNG, with a row of real frames above a row of the model's for each pair."""
    rows = [as_rgb(image, frames) for pair in pairs for frames in pair]
    times = max(SIDE // max(image.size[:2]), 1)
    height, width = (times * side for side in image.size[:2])
    size = MARGIN + max(map(len, rows)) * (width + GAP), len(rows) * (height + 2 * GAP)
    page = PIL.Image.new("RGB", size, "white")
    for place, row in enumerate(rows):
        top = place * (height + 2 * GAP) + GAP * (1 - place % 2) + GAP // 2
        label = ("real", "model")[place % 2]
        PIL.ImageDraw.Draw(page).text((GAP, top + height // 2), label, "black", anchor="lm")
        for column, frame in enumerate(row):
            tile = PIL.Image.fromarray(frame.repeat(times, 0).repeat(times, 1))
            page.paste(tile, (MARGIN + column * (width + GAP), top))
    page.save(file := io.BytesIO(), "PNG")
    return file.getvalue()
