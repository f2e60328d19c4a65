"""Writing pictures as a GIF or an MP4, one at a time, so that none is kept in memory."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from PIL import GifImagePlugin, Image, ImageChops

from canter.core.errors import SettingError
from canter.core.extras import require
from canter.io.files import replacing


class Gif:
    """Each frame holds only the rectangle that changed, in its own colours."""

    def __init__(self, file: BinaryIO, fps: float) -> None:
        self._file, self._last = file, None
        self._delay = min(max(round(100 / fps), 2), 6000) * 10  # browsers slow a shorter one down

    def add(self, image: Any) -> None:
        box: Any = (0, 0, *image.size)
        if self._last is not None:
            box = ImageChops.difference(image, self._last).getbbox() or (0, 0, 1, 1)
        part = image.crop(box)  # the median cut keeps a few colours exactly, but is slow on many
        kind = Image.Quantize.MEDIANCUT if part.getcolors(256) else Image.Quantize.FASTOCTREE
        part = part.quantize(256, kind)
        if self._last is None:
            self._file.writelines(GifImagePlugin.getheader(part.copy(), info={"loop": 0})[0])
        about = {"duration": self._delay, "disposal": 1, "include_color_table": True}
        self._file.writelines(GifImagePlugin.getdata(part, box[:2], **about))
        self._last = image

    def close(self) -> None:
        self._file.write(b";")


class Mp4:
    def __init__(self, file: BinaryIO, fps: float) -> None:
        self._av = require("av", "play")
        self._container = self._av.open(file, "w", format="mp4")
        self._stream = self._container.add_stream("h264", Fraction(fps).limit_denominator(1001))

    def add(self, image: Image.Image) -> None:
        if not (codec := self._stream.codec_context).is_open:  # H.264 takes even sides only
            codec.width, codec.height = (side + side % 2 for side in image.size)
        self._container.mux(self._stream.encode(self._av.VideoFrame.from_image(image)))

    def close(self) -> None:
        self._container.mux(self._stream.encode())
        self._container.close()


def writer_for(path: Path) -> type[Gif | Mp4]:
    if path.suffix.lower() not in (".gif", ".mp4"):
        raise SettingError(f"Cannot tell the format of {path}. Name it .gif or .mp4.")
    return Gif if path.suffix.lower() == ".gif" else Mp4


@contextmanager
def recording(path: Path, fps: float, widest: int = 4096) -> Iterator[Callable[[np.ndarray], None]]:
    """A function that adds a picture. All are brought to the size of the first."""
    size: list[tuple[int, int]] = []

    def add(picture: np.ndarray) -> None:
        image = Image.fromarray(picture)
        image.thumbnail((widest, widest))
        size[:] = size or [image.size]
        writer.add(image.resize(size[0]))

    with replacing(path) as file:
        writer = writer_for(path)(file, fps)
        try:
            yield add
        finally:
            writer.close()
