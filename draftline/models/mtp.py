"""The multi-token-prediction head, in Qwen3.5's arrangement.

Its entry at position j fuses token j with the hidden state of position j - 1, and predicts token j + 1. That
depends on tokens up to j only, like the backbone's keys at j, so the head can share the backbone's pages.
Layer d takes layer d - 1's outputs in place of the backbone's, and so predicts d tokens further ahead.
"""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from draftline.devices import upload
from draftline.models.architecture import LayerSpec
from draftline.models.batch import Batch
from draftline.models.decoder import Decoder
from draftline.models.kv_cache import KVCache
from draftline.models.layers import DecoderLayer
from draftline.models.weights import Weights

DEFAULT_DRAFT_TEMPERATURE = 0.8


class MtpHead:
    def __init__(
        self,
        decoder: Decoder,
        weights: Weights,
        specs: Sequence[LayerSpec],
        draft_token_ids: Tensor | None = None,
        draft_temperature: float = DEFAULT_DRAFT_TEMPERATURE,
    ) -> None:
        """With `draft_token_ids`, drafts come from those tokens only: a small model's LM head dwarfs the rest.

        Drafts are sampled at `draft_temperature` times the row's temperature. An unsure head is flatter than the
        model, so at the row's own temperature the noise would sway it too much.
        """
        load = replace(decoder.loader, weights=weights)
        hidden = decoder.architecture.hidden_size
        self.specs, self.draft_temperature = specs, draft_temperature
        self._decoder, self._kernels = decoder, decoder.kernels
        self._embedding_norm = load.norm("mtp.pre_fc_norm_embedding")
        self._hidden_norm = load.norm("mtp.pre_fc_norm_hidden")
        self._fuse = load.matrix(("mtp.fc", hidden), inputs=2 * hidden)
        self._layers = [
            DecoderLayer(load, f"mtp.layers.{level}", spec, first_position=level + 1)
            for level, spec in enumerate(specs)
        ]
        self._norm = load.norm("mtp.norm")
        weights.refuse_unread("mtp.")
        self.draft_token_ids: Tensor | None = None
        self._lm_head = decoder.lm_head
        if draft_token_ids is not None:
            self.draft_token_ids = upload(draft_token_ids.tolist(), self._kernels.device)
            self._lm_head = self._kernels.pack(decoder.output_embedding()[draft_token_ids])

    def absorb(self, batch: Batch, hidden: Tensor, cache: KVCache) -> None:
        """Write the entries of verified tokens from the backbone's `hidden` [T, hidden], over any left by drafting."""
        own, previous = self._slot_mapping(batch, back=0), self._slot_mapping(batch, back=1)
        for layer, kv, saved in zip(self._layers, cache.head_layers, cache.head_inputs, strict=True):
            saved[own] = hidden  # first, since a neighbour with the same prefix may need it in this very batch
            x = self._fused(batch, saved[previous])
            if layer is self._layers[-1]:
                layer.remember(layer.project(x), kv, batch)
            else:
                layer(x, kv, batch)
                hidden = self._kernels.rms_norm(x, self._norm)

    def first_inputs(self, batch: Batch, cache: KVCache) -> Tensor:
        """[layers, S, hidden], to start drafting after each sequence's newest token."""
        previous = self._slot_mapping(batch, back=1)
        return torch.stack([saved[previous] for saved in cache.head_inputs])

    def draft(self, batch: Batch, inputs: Tensor, depth: int, cache: KVCache) -> tuple[Tensor, Tensor]:
        """One step of a chain, with one token a sequence. Gives logits over `draft_token_ids` and the next inputs."""
        outputs = []
        for layer, kv, previous in zip(self._layers, cache.head_layers, inputs, strict=True):
            x = self._fused(batch, previous)
            layer(x, kv, batch)
            outputs.append(self._kernels.rms_norm(x, self._norm))
        predicting = outputs[depth % len(outputs)]  # it also stands in for the backbone's state, not yet known
        return self._decoder.logits(predicting, self._lm_head), torch.stack([predicting, *outputs[:-1]])

    def _fused(self, batch: Batch, previous: Tensor) -> Tensor:
        embedded = self._kernels.rms_norm(self._decoder.embed_batch(batch), self._embedding_norm)
        return self._fuse(torch.cat([embedded, self._kernels.rms_norm(previous, self._hidden_norm)], dim=1))

    def _slot_mapping(self, batch: Batch, back: int) -> Tensor:
        return upload(batch.slot_mapping(self._kernels.page_size, back), self._kernels.device)
