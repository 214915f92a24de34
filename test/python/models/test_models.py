"""Whole models, written as their users write them."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from support import DTYPES, compiled_gradients, cpu_autocast_gradients, eager_gradients, relative_error, sgd_step

VOCABULARY, WIDTH, HEADS, LENGTH = 23, 24, 3, 11


def rotate(x):
    angles = torch.outer(torch.arange(x.shape[-2]), 100 ** -torch.linspace(0, 1, x.shape[-1] // 2)).to(x.device)
    even, odd = x[..., ::2], x[..., 1::2]
    return torch.stack(
        [even * angles.cos() - odd * angles.sin(), even * angles.sin() + odd * angles.cos()], -1
    ).flatten(-2)


class ExplicitBlock(nn.Module):
    """A masked softmax written out, with rotary positions, RMS norm and a gated MLP."""

    def __init__(self, dropout):
        super().__init__()
        self.norm, self.drop = nn.RMSNorm(WIDTH), nn.Dropout(dropout)
        self.qkv, self.up, self.down = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, 62), nn.Linear(31, WIDTH)
        self.register_buffer("past", torch.ones(1, 1, 32, 32).tril())

    def mlp(self, x):
        gate, value = self.up(x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)).chunk(2, -1)
        return self.down(self.drop(F.silu(gate) * value))

    def forward(self, x, padding):
        rows, length, _ = x.shape
        q, k, v = (t.view(rows, length, HEADS, -1).transpose(1, 2) for t in self.qkv(self.norm(x)).split(WIDTH, 2))
        scores = rotate(q) @ rotate(k).transpose(-2, -1) / k.size(-1) ** 0.5
        weights = F.softmax(scores.masked_fill(self.past[:, :, :length, :length] == 0, float("-inf")), dim=-1)
        x = x + (self.drop(weights) @ v).transpose(1, 2).contiguous().view(rows, length, WIDTH)
        return x + checkpoint(self.mlp, x, use_reentrant=False)


class Encoder(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        layer = nn.TransformerEncoderLayer(WIDTH, HEADS, 37, dropout, "gelu", batch_first=True)
        self.layers = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)

    def forward(self, x, padding):
        return self.layers(x, src_key_padding_mask=padding)


class FrozenEncoder(Encoder):
    """In eager mode, this takes PyTorch's fused inference path."""

    def __init__(self, dropout):
        super().__init__(dropout)
        self.eval().requires_grad_(False)

    def forward(self, x, padding):
        with torch.no_grad():
            features = self.layers(x)
        return x * features


class Decoder(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.layers = nn.TransformerDecoder(nn.TransformerDecoderLayer(WIDTH, HEADS, 37, dropout, norm_first=True), 1)

    def forward(self, x, padding):
        mask = nn.Transformer.generate_square_subsequent_mask(LENGTH, x.device)
        return self.layers(x.transpose(0, 1), x.transpose(0, 1)[:4], tgt_mask=mask).transpose(0, 1)


class AttentionWithWeights(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.attention = nn.MultiheadAttention(WIDTH, HEADS, dropout, batch_first=True)

    def forward(self, x, padding):
        mixed, weights = self.attention(x, x, x, key_padding_mask=padding)
        return mixed + weights @ x


class NormalizedMlp(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.norm = nn.BatchNorm1d(LENGTH)
        self.layers = nn.Sequential(nn.utils.parametrizations.weight_norm(nn.Linear(WIDTH, WIDTH)), nn.Dropout(dropout))

    def forward(self, x, padding):
        return self.layers(F.gelu(self.norm(x)))


BLOCKS = [ExplicitBlock, Encoder, FrozenEncoder, Decoder, AttentionWithWeights, NormalizedMlp]


def build(block, dropout, device):
    model = nn.ModuleDict(
        {"embed": nn.Embedding(VOCABULARY, WIDTH, 0), "block": block(dropout), "head": nn.Linear(WIDTH, VOCABULARY)}
    )
    return model.to(device), (
        torch.randint(VOCABULARY, (3, LENGTH + 1)).to(device),
        torch.tensor([11, 5, 8]).to(device),
    )


def next_token_loss(model, tokens, lengths):
    padding = torch.arange(LENGTH, device=tokens.device) >= lengths[:, None]
    logits = model.head(model.block(model.embed(tokens[:, :-1]), padding))
    return F.cross_entropy(logits.transpose(1, 2), tokens[:, 1:].masked_fill(padding, -100))


@pytest.mark.parametrize("block", BLOCKS)
def test_fp32_with_dropout(block, device):
    model, batch = build(block, 0.2, device)
    report = sgd_step(next_token_loss, model, opt_level="O0").check(*batch)
    assert report, report
    assert max(report.parameter_errors.values()) < 1e-4, report


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("block", [block for block in BLOCKS if block is not FrozenEncoder])
def test_mixed_precision_is_as_close_as_autocast(block, dtype, device):
    model, batch = build(block, 0.0, device)
    _, expected = eager_gradients(next_token_loss, model, batch)
    autocast = cpu_autocast_gradients(next_token_loss, model, batch, dtype)
    _, found = compiled_gradients(next_token_loss, model, batch, dtype=dtype)
    assert relative_error(found, expected) <= 1.5 * relative_error(autocast, expected)
