"""Moving values to the device that a model runs on."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor


def upload(values: NDArray[np.generic] | Sequence[int], device: torch.device) -> Tensor:
    """Host values on `device`, without waiting for the work queued there. A list becomes int64."""
    host = values if isinstance(values, np.ndarray) else np.array(values, np.int64)
    tensor = torch.from_numpy(host)
    return tensor if device.type == "cpu" else tensor.pin_memory().to(device, non_blocking=True)
