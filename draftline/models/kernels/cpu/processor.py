"""What this processor's vector unit offers."""

import numba
from llvmlite import binding

_FEATURES = (numba.config.CPU_FEATURES or binding.get_host_cpu_features().flatten()).split(",")  # type: ignore[attr-defined]

AVX2 = "+avx2" in _FEATURES
AVX512 = "+avx512f" in _FEATURES
BFLOAT16_DOT = AVX512 and "+avx512bf16" in _FEATURES
VNNI = ("+avx512vnni" if AVX512 else "+avxvnni") in _FEATURES
BYTE_PAIRS = "+avx512bw" in _FEATURES if AVX512 else AVX2

_MODEL = numba.config.CPU_NAME or binding.get_host_cpu_name()  # type: ignore[attr-defined]
NAME = f"{_MODEL} {'avx512' if AVX512 else 'avx2' if AVX2 else 'generic'}"

# A tile is TILE_ROWS x PANEL sums, which with their operands fill the vector registers.
LANES, TILE_ROWS = (16, 12) if AVX512 else (8, 6)
PANEL = 2 * LANES


def faster_setting() -> str | None:
    """What to tell a user who runs float32 here."""
    if not (VNNI or BYTE_PAIRS):
        return None
    closer = ", and so is model.dtype: bfloat16, which stays closer to float32" if BFLOAT16_DOT else ""
    return f"On this processor model.quantization: int8 is faster{closer}; the same seed then gives other rows."
