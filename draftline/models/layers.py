"""A decoder layer, built from its spec."""

from torch import Tensor

from draftline.models.architecture import AttentionSpec, LayerSpec, MlpSpec
from draftline.models.batch import Batch
from draftline.models.feed_forward import Experts, Mlp
from draftline.models.kv_cache import LayerCache
from draftline.models.loader import WeightLoader
from draftline.models.mixers import Attention, DeltaNet


class DecoderLayer:
    def __init__(self, load: WeightLoader, prefix: str, spec: LayerSpec, first_position: int = 0) -> None:
        self.spec = spec
        self._kernels = load.kernels
        self._norm = load.norm(f"{prefix}.input_layernorm")
        self._mixer = (
            Attention(load, prefix, spec.mixer, first_position)
            if isinstance(spec.mixer, AttentionSpec)
            else DeltaNet(load, prefix, spec.mixer)
        )
        self._branches = [
            Mlp(load, prefix, part) if isinstance(part, MlpSpec) else Experts(load, prefix, part)
            for part in spec.feed_forward
        ]
        self._mixer_output_norm = load.optional_norm(prefix, spec.mixer_output_norm)
        self._feed_forward_output_norm = load.optional_norm(prefix, spec.feed_forward_output_norm)
        self._output_scale = load.floats(f"{prefix}.{spec.output_scale}", 1) if spec.output_scale else None

    def __call__(self, x: Tensor, cache: LayerCache, batch: Batch) -> Tensor:
        """Update the residual stream `x` [T, hidden] in place. Gives the mixer's input, for `remember`."""
        scale, projected = self.spec.residual_scale, self.project(x)
        mixed = self._mixer.mix(projected, cache, batch)
        if self._mixer_output_norm or scale != 1:
            self._kernels.add(x, self._mixer.output(mixed), norm=self._mixer_output_norm, scale=scale)
        else:
            self._mixer.output(mixed, residual=x)

        # A lone, plain branch adds straight to x. Otherwise each must see x as it was before the others.
        direct = len(self._branches) == 1 and not self._feed_forward_output_norm and scale == 1
        first, *others = self._branches
        total = first.add_to(x if direct else None, x)
        for branch in others:
            branch.add_to(total, x)
        if not direct:
            self._kernels.add(x, total, norm=self._feed_forward_output_norm, scale=scale)
        if self._output_scale is not None:
            x *= self._output_scale
        return projected

    def project(self, x: Tensor) -> Tensor:
        return self._mixer.input(x, norm=self._norm)

    def remember(self, projected: Tensor, cache: LayerCache, batch: Batch) -> None:
        """Update the cache, for when the layer's output is not wanted."""
        self._mixer.remember(projected, cache, batch)
