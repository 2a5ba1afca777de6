"""The multi-token-prediction head, in Qwen3.5's arrangement.

Its entry at position j fuses token j with the hidden state of position j - 1, and predicts token j + 1. That
depends on tokens up to j only, like the backbone's keys at j, so the head can share the backbone's pages.
Layer d takes layer d - 1's outputs in place of the backbone's, and so predicts d tokens further ahead.
"""

import numpy as np
import torch
from torch import Tensor

from draftline.models.batch import Batch, upload
from draftline.models.decoder import Decoder
from draftline.models.layers import AttentionLayer, Loader
from draftline.models.memory import Memory
from draftline.models.weights import Weights


class MtpHead:
    def __init__(self, decoder: Decoder, weights: Weights, layers: int, draft_token_ids: Tensor | None = None) -> None:
        """With `draft_token_ids`, drafts come from those tokens only: a small model's LM head dwarfs the rest."""
        load = Loader(weights, decoder.architecture, decoder.kernels)
        hidden = decoder.architecture.hidden_size
        self._decoder, self._kernels = decoder, decoder.kernels
        self._embedding_norm = load.norm("mtp.pre_fc_norm_embedding")
        self._hidden_norm = load.norm("mtp.pre_fc_norm_hidden")
        self._fuse = load.linear({"mtp.fc": hidden}, 2 * hidden)
        self.layers = [
            AttentionLayer(load, f"mtp.layers.{level}", decoder.rotary, first_position=level + 1)
            for level in range(layers)
        ]
        self._norm = load.norm("mtp.norm")
        weights.refuse_unread("mtp.")
        self.draft_token_ids: list[int] | range = range(decoder.architecture.vocab_size)
        self._lm_head = decoder.lm_head
        if draft_token_ids is not None:
            self.draft_token_ids = draft_token_ids.tolist()
            self._lm_head = self._kernels.pack(decoder.output_embedding()[draft_token_ids])

    def absorb(self, batch: Batch, hidden: Tensor, memory: Memory) -> None:
        """Write the entries of verified tokens from the backbone's `hidden` [T, hidden], over any left by drafting."""
        own, previous = self._places(batch, back=0), self._places(batch, back=1)
        for layer, kv, saved in zip(self.layers, memory.head_kv, memory.head_inputs.flatten(1, 2), strict=True):
            saved[own] = hidden  # first, since a neighbour with the same prefix may need it in this very batch
            x = self._fused(batch, saved[previous])
            if layer is self.layers[-1]:
                layer.store_kv(x, kv, batch)
            else:
                layer(x, kv, batch)
                hidden = self._kernels.rms_norm(x, self._norm)

    def first_inputs(self, batch: Batch, memory: Memory) -> Tensor:
        """[layers, S, hidden], to start drafting after each sequence's newest token."""
        return memory.head_inputs.flatten(1, 2)[:, self._places(batch, back=1)]

    def draft(self, batch: Batch, inputs: Tensor, depth: int, memory: Memory) -> tuple[Tensor, Tensor]:
        """One step of a chain, with one token a sequence. Gives logits over `draft_token_ids` and the next inputs."""
        outputs = []
        for layer, kv, previous in zip(self.layers, memory.head_kv, inputs, strict=True):
            x = self._fused(batch, previous)
            layer(x, kv, batch)
            outputs.append(self._kernels.rms_norm(x, self._norm))
        predicting = outputs[depth % len(outputs)]  # it also stands in for the backbone's state, not yet known
        return self._kernels.linear(predicting, self._lm_head).float(), torch.stack([predicting, *outputs[:-1]])

    def _fused(self, batch: Batch, previous: Tensor) -> Tensor:
        embedded = self._kernels.rms_norm(self._decoder.embed(batch.tensors.token_ids), self._embedding_norm)
        joined = torch.cat([embedded, self._kernels.rms_norm(previous, self._hidden_norm)], dim=1)
        return self._kernels.linear(joined, self._fuse)

    def _places(self, batch: Batch, back: int) -> Tensor:
        """Where the position `back` before each token is, counting through all pages."""
        size = self._kernels.page_size
        pages, places = np.divmod(np.maximum(batch.positions - back, 0), size)
        return upload(batch.page_tables[batch.owners, pages].astype(np.int64) * size + places, self._kernels.device)
