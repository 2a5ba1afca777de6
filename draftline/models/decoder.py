"""The language model: Llama, Qwen2, Qwen3 and dense Qwen3.5 are all this one decoder."""

from typing import NamedTuple

import torch
from torch import Tensor

from draftline.models.architecture import Architecture
from draftline.models.batch import Batch
from draftline.models.kernels import Kernels
from draftline.models.layers import AttentionLayer, DeltaNetLayer, Loader
from draftline.models.memory import Memory
from draftline.models.weights import Weights


class Pass(NamedTuple):
    hidden: Tensor  # [T, hidden], after the final norm
    recurrent_inputs: list[Tensor]
    """Each delta-net layer's input [T, ...], kept only when the batch holds drafts."""


class Decoder:
    def __init__(self, architecture: Architecture, weights: Weights, kernels: Kernels, max_length: int) -> None:
        self.architecture = architecture
        self.kernels = kernels
        self.max_length = max_length
        self.rotary = architecture.rotary_table(max_length, kernels.device)
        load = Loader(weights, architecture, kernels)
        table_shape = architecture.vocab_size, architecture.hidden_size
        self._embedding = weights.get("model.embed_tokens.weight", *table_shape).to(kernels.device, copy=True)
        self._layers = [
            DeltaNetLayer(load, f"model.layers.{index}", architecture.delta_net)
            if recurrent and architecture.delta_net
            else AttentionLayer(load, f"model.layers.{index}", self.rotary)
            for index, recurrent in enumerate(architecture.recurrent)
        ]
        weights.refuse_unread("model.layers.")
        self.norm = load.norm("model.norm")
        self._weights = weights
        self.lm_head = kernels.pack(self.output_embedding())

    def output_embedding(self) -> Tensor:
        """The LM head's matrix [vocabulary, hidden], as stored."""
        if self.architecture.tied_embeddings and "lm_head.weight" not in self._weights:
            return self._embedding
        return self._weights.get("lm_head.weight", *self._embedding.shape)

    def embed(self, token_ids: Tensor) -> Tensor:
        return torch.index_select(self._embedding, 0, token_ids).to(self.kernels.dtype)

    def forward(self, batch: Batch, memory: Memory) -> Pass:
        x = self.embed(batch.tensors.token_ids)
        kv, recurrent, has_drafts = iter(memory.kv), iter(memory.recurrent), batch.drafts.any()
        recurrent_inputs = []
        for layer in self._layers:
            if isinstance(layer, AttentionLayer):
                layer(x, next(kv), batch)
            else:
                projected = layer(x, *next(recurrent), batch)
                recurrent_inputs += [projected] if has_drafts else []
        return Pass(self.kernels.rms_norm(x, self.norm), recurrent_inputs)

    def logits(self, hidden: Tensor) -> Tensor:
        return self.kernels.linear(hidden, self.lm_head).float()

    def accept_drafts(self, result: Pass, rows: Tensor, accepted: Batch, memory: Memory) -> None:
        """Advance the recurrent state over accepted drafts, which were `rows` of the pass.

        A pass leaves the state before its drafts, so rejecting one needs no rollback and no spare slot.
        """
        layers = (layer for layer in self._layers if isinstance(layer, DeltaNetLayer))
        for layer, projected, tensors in zip(layers, result.recurrent_inputs, memory.recurrent, strict=True):
            layer.recur(projected[rows], *tensors, accepted)
