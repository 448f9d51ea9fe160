"""A byte-level language model: each block has a short convolution, sparse attention and an MLP."""

from dataclasses import dataclass, field

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup

import thinops

VOCABULARY = 256


@dataclass(frozen=True)
class Config:
    layers: int = 2
    width: int = 96
    heads: int = 4
    kv_heads: int = 1
    head_dim: int = 16
    block_size: int = 16
    block_counts: int = 4
    window: int = 16
    attention: str = "fla"  # or "paper"

    def attention_options(self) -> dict:
        """The paper compresses half a block at a time, at a stride of a quarter."""
        if self.attention == "fla":
            return {}
        compression = (self.block_size // 2, self.block_size // 4)
        return {"compression": compression, "learned_compressor": True, "separate_kv": True}


@dataclass
class Cache:
    """What one block remembers between the steps of generation."""

    convolution: Tensor | None = None
    attention: thinops.nn.NativeSparseAttention.Cache = field(
        default_factory=thinops.nn.NativeSparseAttention.Cache
    )


class Block(nn.Module):
    def __init__(self, config: Config, library) -> None:
        super().__init__()
        width = config.width
        self.norms = nn.ModuleList(nn.RMSNorm(width, eps=1e-6) for _ in range(3))
        self.convolution = library.ShortConvolution(width, 4)
        self.attention = library.NativeSparseAttention(
            hidden_size=width,
            num_heads=config.heads,
            num_kv_heads=config.kv_heads,
            head_dim=config.head_dim,
            block_size=config.block_size,
            block_counts=config.block_counts,
            window_size=config.window,
            **config.attention_options(),
        )
        self.mlp = nn.Sequential(
            nn.Linear(width, 4 * width, bias=False),
            nn.GELU(),
            nn.Linear(4 * width, width, bias=False),
        )

    def forward(
        self, x: Tensor, cache: Cache | None = None, group: ProcessGroup | None = None
    ) -> Tensor:
        if cache is None:
            split = {} if group is None else {"process_group": group}  # fla's layers take none
            x = x + self.convolution(self.norms[0](x), **split)[0]
            x = x + self.attention(self.norms[1](x), **split)
        else:
            y, cache.convolution = self.convolution(
                self.norms[0](x), cache=cache.convolution, output_final_state=True
            )
            x = x + y
            x = x + self.attention(self.norms[1](x), cache=cache.attention)
        return x + self.mlp(self.norms[2](x))


class LanguageModel(nn.Module):
    """`library` supplies the three layers that have kernels of their own."""

    def __init__(self, config: Config, library=thinops.nn) -> None:
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, config.width)
        self.blocks = nn.ModuleList(Block(config, library) for _ in range(config.layers))
        self.norm = nn.RMSNorm(config.width, eps=1e-6)
        self.head = nn.Linear(config.width, VOCABULARY, bias=False)
        self.loss = library.FusedLinearCrossEntropyLoss()

    def forward(
        self,
        tokens: Tensor,
        targets: Tensor | None = None,
        caches: list[Cache] | None = None,
        group: ProcessGroup | None = None,
    ) -> Tensor:
        """The loss if there are `targets`, and otherwise the logits of the next token.

        The ranks of `group` hold consecutive parts of each sequence.
        """
        x = self.embedding(tokens)
        for index, block in enumerate(self.blocks):
            x = block(x, caches[index] if caches else None, group)
        x = self.norm(x)
        if targets is None:
            return self.head(x[:, -1])
        return self.loss(x, targets, self.head.weight)

    @torch.no_grad()
    def generate(self, prompt: Tensor, count: int, temperature: float = 0.7) -> Tensor:
        """Continues `prompt`, [B, T], by `count` tokens. Each step reads only the newest token."""
        caches = [Cache() for _ in self.blocks]
        pieces = [prompt]
        for _ in range(count):
            logits = self(pieces[-1], caches=caches).float()
            pieces.append(torch.multinomial((logits / temperature).softmax(-1), 1))
        return torch.cat(pieces, 1)
