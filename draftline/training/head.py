"""`models.mtp.MtpHead` with one layer, in differentiable PyTorch, running many chains of drafts at once."""

from typing import NamedTuple, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from draftline.models.architecture import Architecture, MlpSpec
from draftline.models.kernels.portable import rotate


class Entries(NamedTuple):
    """Some of the head's keys and values, in the order of their rows in the packed batch."""

    rows: Tensor  # [E]: a verified token's own row, or the row at which a draft's chain began
    keys: Tensor  # [E, kv_heads, head_dim]
    values: Tensor  # [E, kv_heads, head_dim]


class Context(NamedTuple):
    """What chains attend to. The batch's examples are packed end to end, with one row for each token."""

    ends: Tensor  # [examples]: the row after each example's last
    verified: Entries
    drafted: list[Entries]
    """One for each link after the first."""


class _Norm(nn.Module):
    def __init__(self, width: int, architecture: Architecture) -> None:
        super().__init__()
        self.offset, self.eps = architecture.norm_offset, architecture.norm_eps
        self.weight = nn.Parameter(torch.full((width,), 1 - self.offset))

    def forward(self, x: Tensor) -> Tensor:
        return F.rms_norm(x.float(), self.weight.shape, self.weight + self.offset, self.eps)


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

    def entries(self, x: Tensor, rows: Tensor, rotary: Tensor) -> Entries:
        keys, values = (project(x).unflatten(1, (-1, self.shape.head_dim)) for project in (self.k_proj, self.v_proj))
        return Entries(rows, rotate(self.k_norm(keys), rotary), values)

    def forward(self, x: Tensor, starts: Tensor, rotary: Tensor, context: Context) -> Tensor:
        size = self.shape.head_dim
        projected = self.q_proj(x).unflatten(1, (self.shape.heads, -1))  # [chains, heads, query and maybe gate]
        queries = rotate(self.q_norm(projected[..., :size]), rotary)
        examples = zip(
            _by_example(context.ends, starts, queries),
            *(_by_example(context.ends, *entries) for entries in (context.verified, *context.drafted)),
            strict=True,
        )
        mixed = torch.cat([_attend(rows, own, entries) for (rows, own), *entries in examples if len(rows)])
        return self.o_proj((mixed * projected[..., size:].sigmoid() if self.shape.gated else mixed).flatten(1))


def _by_example(ends: Tensor, rows: Tensor, *columns: Tensor) -> list[tuple[Tensor, ...]]:
    """Cut `rows`, which ascend, and their `columns` where each example ends."""
    counts = torch.searchsorted(rows, ends).diff(prepend=ends.new_zeros(1)).tolist()
    return list(zip(*(column.split(counts) for column in (rows, *columns)), strict=True))


def _attend(starts: Tensor, queries: Tensor, entries: list[tuple[Tensor, ...]]) -> Tensor:
    """Within one example, a chain sees the verified tokens up to its start, and its own drafts."""
    (verified, *drafted), keys, values = zip(*entries, strict=True)
    visible = torch.cat([verified <= starts[:, None], *(rows == starts[:, None] for rows in drafted)], dim=1)
    q, k, v = (part.transpose(0, 1)[None] for part in (queries, torch.cat(keys), torch.cat(values)))
    return F.scaled_dot_product_attention(q, k, v, visible, enable_gqa=True)[0].transpose(0, 1)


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

    def forward(self, x: Tensor, starts: Tensor, rotary: Tensor, context: Context) -> Tensor:
        x = x + self.self_attn(self.input_layernorm(x), starts, rotary, context)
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

    def fuse(self, embedded: Tensor, previous: Tensor, rows: Tensor, rotary: Tensor) -> tuple[Tensor, Entries]:
        """The layer's inputs and entries, for tokens' embeddings and the hidden states before them, both [E, hidden].

        `rotary` has each token's row of the table.
        """
        x = self.fc(torch.cat([self.pre_fc_norm_embedding(embedded), self.pre_fc_norm_hidden(previous)], dim=1))
        layer = cast(_Layer, self.layers[0])
        return x, layer.self_attn.entries(layer.input_layernorm(x), rows, rotary)

    def forward(self, x: Tensor, starts: Tensor, rotary: Tensor, context: Context) -> Tensor:
        """One link of the chains that began at the rows `starts`, from `fuse`'s inputs to outputs [chains, hidden]."""
        return self.norm(self.layers[0](x, starts, rotary, context))


class Chains:
    """Chains of drafts that begin at many rows of a packed batch, and are fed the examples' real tokens."""

    def __init__(
        self,
        head: TrainableHead,
        embedded: Tensor,
        previous: Tensor,
        lengths: list[int],
        rotary: Tensor,
        starts: Tensor,
    ) -> None:
        """Runs the first link. `embedded` and `previous` are as in `fuse`, and `rotary` is the table."""
        self._head, self._embedded, self._starts = head, embedded, starts
        self._rotary = torch.cat([rotary[:length] for length in lengths])
        x, verified = head.fuse(embedded, previous, torch.arange(len(embedded), device=starts.device), self._rotary)
        self._context = Context(torch.tensor(lengths, device=starts.device).cumsum(0), verified, [])
        self.rows = starts
        """The row that each chain has reached."""
        self.outputs = head(x[starts], starts, self._rotary[starts], self._context)
        """[chains, hidden]: each chain's guess at the backbone's hidden state in its row."""

    def advance(self, kept: Tensor) -> bool:
        """Run the next link of the chains that the mask keeps, within their examples. False if there are none."""
        kept = kept & ~torch.isin(self.rows + 1, self._context.ends)
        if not kept.any():
            return False
        self._starts, self.rows = self._starts[kept], self.rows[kept] + 1
        rotary = self._rotary[self.rows]
        x, entries = self._head.fuse(self._embedded[self.rows], self.outputs[kept], self._starts, rotary)
        self._context.drafted.append(entries)
        self.outputs = self._head(x, self._starts, rotary, self._context)
        return True
