"""The language model. Every family is this one decoder, with its own layer specs."""

import torch
from torch import Tensor

from draftline.devices import upload
from draftline.models.architecture import Architecture, DeltaNetSpec
from draftline.models.batch import Batch
from draftline.models.kernels import Kernels
from draftline.models.kernels.matrices import Matrix
from draftline.models.kv_cache import KVCache
from draftline.models.layers import DecoderLayer
from draftline.models.loader import WeightLoader
from draftline.models.weights import Weights

EMBEDDING = "model.embed_tokens.weight"


class Decoder:
    def __init__(self, architecture: Architecture, weights: Weights, kernels: Kernels, max_length: int) -> None:
        self.architecture = architecture
        self.kernels = kernels
        self.max_length = max_length
        self.loader = WeightLoader(weights, architecture, kernels, max_length)
        self._tied = architecture.tied_embeddings and "lm_head.weight" not in weights
        # The largest matrices come first, while their temporary copies have the most room.
        self.lm_head = kernels.pack(self.output_embedding())
        self._embedding = None if self._tied else self._table(EMBEDDING).to(kernels.device, copy=True)
        self._layers = [
            DecoderLayer(self.loader, f"model.layers.{index}", spec) for index, spec in enumerate(architecture.layers)
        ]
        weights.refuse_unread("model.layers.")
        self.norm = self.loader.norm("model.norm")

    def output_embedding(self) -> Tensor:
        """The LM head's matrix [vocabulary, hidden], read from the checkpoint."""
        return self._table(EMBEDDING if self._tied else "lm_head.weight")

    def embed(self, token_ids: Tensor) -> Tensor:
        table, scale = self._embedding, self.architecture.embedding_scale
        rows = self.lm_head.rows(token_ids) if table is None else torch.index_select(table, 0, token_ids)
        rows = rows.to(self.kernels.dtype)
        return rows if scale == 1 else rows * scale

    def embed_batch(self, batch: Batch) -> Tensor:
        """[T, hidden], with each image's embeddings in place of its placeholders'."""
        x = self.embed(batch.tensors.token_ids)
        for rows, embeddings in batch.image_embeddings:
            x[upload(rows, x.device)] = embeddings
        return x

    def forward(self, batch: Batch, cache: KVCache) -> tuple[Tensor, list[Tensor]]:
        """The hidden states [T, hidden] after the final norm, and each delta-net layer's input [drafts, ...]."""
        x = self.embed_batch(batch)
        draft_inputs = []
        for layer, own in zip(self._layers, cache.layers, strict=True):
            projected = layer(x, own, batch)
            if isinstance(layer.spec.mixer, DeltaNetSpec) and batch.draft_rows is not None:
                draft_inputs.append(torch.index_select(projected, 0, batch.draft_rows))
        return self.kernels.rms_norm(x, self.norm), draft_inputs

    def logits(self, hidden: Tensor, lm_head: Matrix | None = None) -> Tensor:
        """The logits [T, vocabulary], in float32. `lm_head` stands in for the model's own."""
        scale, cap = self.architecture.logit_scale, self.architecture.logit_cap
        logits = (lm_head or self.lm_head)(hidden if scale == 1 else hidden * scale).float()
        return logits if cap is None else self.kernels.soft_cap(logits, cap)

    def accept_drafts(self, draft_inputs: list[Tensor], rows: Tensor, accepted: Batch, cache: KVCache) -> None:
        """Advance the recurrent state over accepted drafts, which are `rows` of a pass's `draft_inputs`.

        A pass leaves the state before its drafts, so rejecting one needs no rollback and no spare slot.
        """
        pairs = zip(self._layers, cache.layers, strict=True)
        recurrent = [(layer, own) for layer, own in pairs if isinstance(layer.spec.mixer, DeltaNetSpec)]
        for (layer, own), projected in zip(recurrent, draft_inputs, strict=True):
            layer.remember(projected[rows], own, accepted)

    def _table(self, name: str) -> Tensor:
        return self.loader.weights.get(name, self.architecture.vocab_size, self.architecture.hidden_size)
