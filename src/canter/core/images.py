"""Which axes of an image are its rows, columns and channels."""

import math
from dataclasses import dataclass
from typing import Any, Self

from canter.core.errors import SettingError
from canter.core.observations import Field


@dataclass(frozen=True)
class Image:
    """`layout` has a letter an axis: h, w, c for channels, and t for each stack of frames.

    It is None if the shape does not tell, which only matters to what needs the picture.
    """

    shape: tuple[int, ...]
    layout: str | None

    @classmethod
    def of(cls, field: Field, stacked: bool, given: str | None) -> Self:
        frame = field.shape[stacked:][-3:]
        layout = "hw" if len(frame) == 2 else _evident_layout(frame)
        if given and len(frame) == 3:
            layout = given[-3:]
        return cls(field.shape, layout and layout.rjust(len(field.shape), "t"))

    @property
    def size(self) -> tuple[int, int, int]:
        """Rows, columns, and the channels of all frames together."""
        rows, columns = (self.shape[self._axes.index(axis)] for axis in "hw")
        return rows, columns, math.prod(self.shape) // (rows * columns)

    @property
    def colours(self) -> int:
        """3 if the channels come in red, green and blue, and otherwise 1."""
        channels = self.shape[self._axes.index("c")] if "c" in self._axes else 1
        return 3 if channels % 3 == 0 else 1

    def channels_last(self, batch: Any) -> Any:
        """A batch of these images as [batch, row, column, channel]."""
        return batch.transpose(self._order).reshape(len(batch), *self.size)

    def in_own_layout(self, batch: Any) -> Any:
        """Undo `channels_last`."""
        order, shape = self._order, (len(batch), *self.shape)
        back = sorted(range(len(order)), key=order.__getitem__)
        return batch.reshape([shape[axis] for axis in order]).transpose(back)

    @property
    def _order(self) -> list[int]:
        axes = "n" + self._axes
        return sorted(range(len(axes)), key=lambda axis: "nhwtc".index(axes[axis]))

    def require_layout(self) -> str:
        if self.layout is None:
            raise SettingError(
                f"An image of shape {self.shape} does not show where its channels are. Set "
                "image_layout to hwc (channels last) or chw (first), or encoder to flat."
            )
        return self.layout

    _axes = property(require_layout)


def _evident_layout(frame: tuple[int, ...]) -> str | None:
    """Channels lie at the one end that leaves a square, or else is far shorter than the rest."""
    first, middle, last = frame
    for channels_first, channels_last in [
        (middle == last, first == middle),
        (2 * first <= min(middle, last), 2 * last <= min(first, middle)),
    ]:
        if channels_first != channels_last:
            return "chw" if channels_first else "hwc"
    return None
