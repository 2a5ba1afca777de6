"""Unquantised hidden states for position 0, for when an int8 model is asked to predict a text's second token.

The first token carries activations in the thousands, which the last layers cancel again, so any 8-bit weights spoil
its prediction: on SmolLM2-1.7B the KL there is 0.1 to 3, against 0.001 elsewhere. That state depends on the token
alone. So it is computed from the checkpoint, one layer in memory at a time, and kept.
"""

from array import array
from collections import OrderedDict
from collections.abc import Iterable
from itertools import islice

import torch
from torch import Tensor

from draftline.models.batch import Batch, Span
from draftline.models.decoder import EMBEDDING, Decoder
from draftline.models.kv_cache import CacheLayout, KVCache
from draftline.models.layers import DecoderLayer
from draftline.models.loader import WeightLoader

_TOKENS_A_PASS = 128
_KEPT_TOKENS = 8192


class FirstTokens:
    def __init__(self, decoder: Decoder) -> None:
        self._decoder = decoder
        self._known: OrderedDict[int, Tensor] = OrderedDict()

    def hidden(self, token: int, upcoming: Iterable[int]) -> Tensor:
        """[hidden]. A pass reads the whole checkpoint, so it takes in `upcoming` tokens too."""
        if token not in self._known:
            unknown = dict.fromkeys(other for other in (token, *upcoming) if other not in self._known)
            tokens = list(islice(unknown, _TOKENS_A_PASS))
            self._known.update(zip(tokens, self._compute(tokens), strict=True))
        self._known.move_to_end(token)
        while len(self._known) > _KEPT_TOKENS:
            self._known.popitem(last=False)
        return self._known[token]

    def _compute(self, tokens: list[int]) -> Tensor:
        architecture, kernels, weights = self._decoder.architecture, self._decoder.kernels, self._decoder.loader.weights
        load = WeightLoader(weights, architecture, kernels, max_length=1, exact=True)
        batch = Batch([Span([token], 0, array("i", [own]), own) for own, token in enumerate(tokens)], kernels.device)
        rows = weights.get(EMBEDDING, architecture.vocab_size, architecture.hidden_size)[torch.tensor(tokens)]
        x = rows.to(kernels.device, kernels.dtype) * architecture.embedding_scale
        for index, spec in enumerate(architecture.layers):
            cache = KVCache(CacheLayout(kernels, [spec]), pages=len(tokens), slots=len(tokens))
            cache.fill(0, paged=False)
            DecoderLayer(load, f"model.layers.{index}", spec)(x, cache.layers[0], batch)
        return kernels.rms_norm(x, self._decoder.norm)
