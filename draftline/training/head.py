"""`models.mtp.MtpHead` with one layer, in differentiable PyTorch."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from draftline.models.architecture import Architecture, MlpSpec
from draftline.models.kernels.portable import rotate


class _Norm(nn.Module):
    def __init__(self, width: int, architecture: Architecture) -> None:
        super().__init__()
        self.offset, self.eps = architecture.norm_offset, architecture.norm_eps
        self.weight = nn.Parameter(torch.full((width,), 1 - self.offset))

    def forward(self, x: Tensor) -> Tensor:
        return F.rms_norm(x, self.weight.shape, self.weight + self.offset, self.eps)


class _Attention(nn.Module):
    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        self.shape = shape = architecture.trained_head_layer[0]
        hidden = architecture.hidden_size
        width, kv_width = shape.heads * shape.head_dim, shape.kv_heads * shape.head_dim
        self.q_proj = nn.Linear(hidden, width * (1 + shape.gated), shape.qkv_bias)
        self.k_proj = nn.Linear(hidden, kv_width, shape.qkv_bias)
        self.v_proj = nn.Linear(hidden, kv_width, shape.qkv_bias)
        self.o_proj = nn.Linear(width, hidden, shape.output_bias)
        self.q_norm, self.k_norm = (
            _Norm(shape.head_dim, architecture) if shape.head_norms else nn.Identity() for _ in "qk"
        )

    def forward(self, x: Tensor, lengths: list[int], rotary: Tensor) -> Tensor:
        size = self.shape.head_dim
        projected = self.q_proj(x).unflatten(1, (self.shape.heads, -1))  # [T, heads, query and maybe gate]
        queries = rotate(self.q_norm(projected[..., :size]), rotary)
        keys = rotate(self.k_norm(self.k_proj(x).unflatten(1, (-1, size))), rotary)
        values = self.v_proj(x).unflatten(1, (-1, size))
        examples = zip(
            *(part[None].transpose(1, 2).split(lengths, dim=2) for part in (queries, keys, values)), strict=True
        )
        parts = [F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True) for q, k, v in examples]
        mixed = torch.cat(parts, dim=2)[0].transpose(0, 1)
        return self.o_proj((mixed * projected[..., size:].sigmoid() if self.shape.gated else mixed).flatten(1))


class _Mlp(nn.Module):
    def __init__(self, hidden: int, spec: MlpSpec) -> None:
        super().__init__()
        self.gate_proj = nn.Linear(hidden, spec.width, spec.bias)
        self.up_proj = nn.Linear(hidden, spec.width, spec.bias)
        self.down_proj = nn.Linear(spec.width, hidden, spec.bias)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(F.silu(self.gate_proj(x)) * self.up_proj(x))


class _Layer(nn.Module):
    def __init__(self, shape: Architecture) -> None:
        super().__init__()
        self.input_layernorm = _Norm(shape.hidden_size, shape)
        self.self_attn = _Attention(shape)
        self.post_attention_layernorm = _Norm(shape.hidden_size, shape)
        self.mlp = _Mlp(shape.hidden_size, shape.trained_head_layer[1])

    def forward(self, x: Tensor, lengths: list[int], rotary: Tensor, wanted: Tensor) -> Tensor:
        x = (x + self.self_attn(self.input_layernorm(x), lengths, rotary))[wanted]
        return x + self.mlp(self.post_attention_layernorm(x))


class TrainableHead(nn.Module):
    """Its parameters are named as a checkpoint's are under `mtp.`."""

    def __init__(self, shape: Architecture) -> None:
        super().__init__()
        self.pre_fc_norm_embedding = _Norm(shape.hidden_size, shape)
        self.pre_fc_norm_hidden = _Norm(shape.hidden_size, shape)
        self.fc = nn.Linear(2 * shape.hidden_size, shape.hidden_size, bias=False)
        self.layers = nn.ModuleList([_Layer(shape)])
        self.norm = _Norm(shape.hidden_size, shape)

    def forward(self, embedded: Tensor, previous: Tensor, lengths: list[int], rotary: Tensor, wanted: Tensor) -> Tensor:
        """Examples are packed end to end: their tokens' embeddings and the hidden states before them are
        [T, hidden], and `rotary` is the table. Gives the outputs at the rows `wanted`.
        """
        x = self.fc(torch.cat([self.pre_fc_norm_embedding(embedded), self.pre_fc_norm_hidden(previous)], dim=1))
        return self.norm(self.layers[0](x, lengths, torch.cat([rotary[:length] for length in lengths]), wanted))
