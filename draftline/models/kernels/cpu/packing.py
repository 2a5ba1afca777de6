"""Laying a matrix out as the panels that `tiles` reads, and reading rows back from them."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from draftline.models.kernels.cpu.linear import BFLOAT16, FLOAT32, INT8, INT8_PAIRS
from draftline.models.kernels.cpu.parallel import parallel_for
from draftline.models.kernels.cpu.processor import LANES, PANEL
from draftline.models.kernels.cpu.quantise import HEADER_BYTES, PAIRS_GROUP, quantise
from draftline.models.kernels.cpu.rowwise import bfloat16_bits
from draftline.models.kernels.cpu.simd import Floats, Ints, Longs, kernel
from draftline.models.kernels.cpu.threads import single_threaded_torch, team
from draftline.models.kernels.matrices import HADAMARD_SIZE, hadamard

_CHUNK_WEIGHTS = 1 << 20  # converted at a time, so that the float32 copy stays in cache
_PLUS_128 = np.uint32(0x80808080)


def group_size(format: int, inputs: int) -> int:
    """How many inputs one step through a panel takes."""
    if format == INT8:  # larger groups run nearer the full integer rate, and wide models bear them
        return 256 if inputs >= 2048 and inputs % 256 == 0 else 128 if inputs % 128 == 0 else HADAMARD_SIZE
    return {INT8_PAIRS: PAIRS_GROUP, BFLOAT16: 2}.get(format, 1)


def panels_shape(format: int, outputs: int, inputs: int) -> tuple[int, int, int]:
    """(panels, steps, words a step)."""
    group, panels = group_size(format, inputs), -(-outputs // PANEL)
    if format >= INT8:
        return panels, -(-inputs // HADAMARD_SIZE) * HADAMARD_SIZE // group, LANES + group // 4 * PANEL
    return panels, -(-inputs // group), PANEL if format in (FLOAT32, BFLOAT16) else LANES


@single_threaded_torch()
def pack(weight: Tensor, format: int, words: Tensor) -> None:
    """Fill `words`, of `panels_shape`, from `weight` [outputs, inputs]."""
    inputs, group = weight.shape[1], group_size(format, weight.shape[1])
    count = max(_CHUNK_WEIGHTS // (PANEL * inputs), 2)
    for part, panels in zip(weight.split(count * PANEL), words.split(count), strict=True):
        padding = 0, words.shape[1] * group - inputs, 0, -len(part) % PANEL
        rows = (F.pad(part, padding) if any(padding) else part).to(torch.float32, copy=True).contiguous()
        _pack_panels(rows.numpy(), format, group, panels.numpy(), team())


def unpack_rows(words: Ints, format: int, indices: Longs) -> Floats:
    """[indices, inputs and their padding]. Every draft looks up an embedding, and NumPy is quicker over few rows."""
    panel, column = np.divmod(indices, PANEL)
    if format == FLOAT32:
        return words.view(np.float32)[panel, :, column]
    if format == BFLOAT16:
        return _widened(np.ascontiguousarray(words[panel, :, column]).view(np.uint16))
    halves = _widened(words.view(np.uint16)[panel, :, 2 * (column % LANES) + column // LANES])
    if format < INT8:
        return halves
    quads = words[:, :, LANES:].reshape(*words.shape[:2], -1, PANEL)[panel, :, :, column]
    values = (np.ascontiguousarray(quads).view(np.uint8).astype(np.float32) - 128) * halves[:, :, None]
    return hadamard(torch.from_numpy(values).flatten(1)).numpy()


def _widened(bfloat16s: np.ndarray) -> Floats:
    return (bfloat16s.astype(np.uint32) << 16).view(np.float32)


@kernel()
def _pack_column(row: Floats, format: int, group: int, panel: Ints, column: int) -> None:
    halves, half = panel.view(np.uint16), 2 * (column % LANES) + column // LANES
    if format == FLOAT32:
        words = row.view(np.int32)
        for step in range(len(panel)):
            panel[step, column] = words[step]
    elif format == BFLOAT16:
        for index in range(len(row)):
            halves[index // 2, 2 * column + index % 2] = bfloat16_bits(row[index])
    elif format < INT8:
        for step in range(len(panel)):
            halves[step, half] = bfloat16_bits(row[step])
    else:
        stored = np.empty((len(panel), (HEADER_BYTES + group) // 4), np.uint32)
        quantise(row, group, False, stored.reshape(-1).view(np.float32))
        for step in range(len(panel)):
            halves[step, half] = stored[step, 1] >> 16
            for word in range(group // 4):
                panel[step, LANES + word * PANEL + column] = stored[step, HEADER_BYTES // 4 + word] ^ _PLUS_128


@kernel()
def _pack_panel(panel: int, rows: Floats, format: int, group: int, panels: Ints) -> None:
    for column in range(PANEL):
        _pack_column(rows[panel * PANEL + column], format, group, panels[panel], column)


@kernel()
def _pack_panels(rows: Floats, format: int, group: int, panels: Ints, team: Longs) -> None:
    parallel_for(team, len(panels), _pack_panel, (rows, format, group, panels))
