"""Choosing the format of bfloat16 or int8 products: the fastest for this processor that matches a reference."""

import warnings
from functools import cache

import torch

from draftline.errors import DraftlineError
from draftline.models.kernels.cpu import linear, processor
from draftline.models.kernels.cpu.matrices import PanelMatrix
from draftline.models.kernels.cpu.memory import Arena

FORMAT_NAMES = {
    linear.ROUNDED: "generic bfloat16",
    linear.BFLOAT16: "AVX-512 BF16",
    linear.INT8: "VNNI" if processor.VNNI else "generic int8",
    linear.INT8_PAIRS: "AVX2 int8" if processor.BYTE_PAIRS else "generic 16-bit int8",
}
# Of the result's root mean square: a few times the format's rounding, and far less than a wrong sum would cause.
_TOLERANCES = {False: 1e-4, True: 0.08}


@cache
def checked_format(int8: bool) -> int:
    if int8:
        formats = [linear.INT8, linear.INT8_PAIRS]
        formats = formats[::-1] if processor.BYTE_PAIRS and not processor.VNNI else formats
    else:
        formats = [linear.BFLOAT16, linear.ROUNDED] if processor.BFLOAT16_DOT else [linear.ROUNDED]
    for format in formats:
        if _is_sound(format, _TOLERANCES[int8]):
            return format
        warnings.warn(f"the {FORMAT_NAMES[format]} product is wrong on this processor, so it is not used", stacklevel=2)
    raise DraftlineError("no product in this precision is right on this processor; use float32")


def _is_sound(format: int, tolerance: float) -> bool:
    """Every height of tile must be near the exact product, and give a row the same bits."""
    random = torch.Generator().manual_seed(0)
    rows = 2 * processor.TILE_ROWS + 1
    for inputs in (192, 384, 2048):  # one of each group size
        weight, x = (torch.randn(count, inputs, generator=random).bfloat16().float() for count in (40, rows))
        matrix = PanelMatrix([weight], 1, None, format, Arena())
        actual, expected = matrix(x), x.double() @ weight.double().T
        if not (actual - expected).abs().max() <= tolerance * inputs**0.5:  # NaN fails too
            return False
        if not all(torch.equal(matrix(x[-count:]), actual[-count:]) for count in range(1, processor.TILE_ROWS + 1)):
            return False
    return True
