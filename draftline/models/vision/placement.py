"""What a forward pass must know of a sequence's images: which embeddings they replace, and how they shift positions."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray
from torch import Tensor


@dataclass
class SequenceImages:
    """One sequence's images in a pass. All positions here count a sequence's tokens from its start."""

    axes: NDArray[np.int32] | None
    """[tokens up to the last image's end, 3]: the rotary positions, for a model that has three. See `three_axes`."""
    embedded: list[tuple[NDArray[np.int64], Tensor]] = field(default_factory=list)
    """For each image that the pass reaches: its placeholders' positions [P], and their embeddings [P, hidden]."""

    def rotary_positions(self, start: int, count: int) -> NDArray[np.int32]:
        """[count, 3] for the tokens from `start` on."""
        positions = np.arange(start, start + count, dtype=np.int32)[:, None].repeat(3, 1)
        if self.axes is not None:
            positions += self.axes[-1].max() + 1 - len(self.axes)
            known = self.axes[start : start + count]
            positions[: len(known)] = known
        return positions


def three_axes(images: Sequence[tuple[int, int, int]]) -> NDArray[np.int32]:
    """Qwen's positions (time, row, column) up to the last image's end, from each image's (start, rows, columns).

    Text has the same position p on every axis. An image that begins at p has (p, p + row, p + column), and the text
    after it goes on from p + max(rows, columns). So from there on, a token's rotary position is behind its place in
    the cache.
    """
    pieces, done, position = [], 0, 0
    for start, rows, columns in images:
        pieces.append(position + np.arange(start - done)[:, None].repeat(3, 1))
        position += start - done
        pieces.append(position + np.indices((1, rows, columns)).reshape(3, -1).T)
        done, position = start + rows * columns, position + max(rows, columns)
    return np.concatenate(pieces).astype(np.int32)
