"""The portable kernels, with Triton in place of the two that loop over sequences.

A launch's grid and constants follow from the numbers of tokens and sequences alone. Positions, pages and slots
are read on the device, so a launch would stay valid if it were captured and replayed on another step's values.
"""

from torch import Tensor

from draftline.models.batch import Batch
from draftline.models.kernels.cuda.attention import paged_attention
from draftline.models.kernels.cuda.delta_net import delta_rule
from draftline.models.kernels.operands import AttentionOperands
from draftline.models.kernels.portable import Kernels


class TritonKernels(Kernels):
    def _attend(self, queries: Tensor, layer: AttentionOperands, kv: Tensor, batch: Batch) -> Tensor:
        spec = layer.spec
        if spec.window or spec.cap or spec.scale != spec.head_dim**-0.5:
            return super()._attend(queries, layer, kv, batch)
        return paged_attention(queries, kv, batch.tensors, layer.first_position)

    def _delta_rule(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        beta: Tensor,
        log_decay: Tensor,
        state: Tensor,
        batch: Batch,
    ) -> Tensor:
        return delta_rule(queries, keys, values, beta, log_decay, state, batch.tensors)
