"""Workloads beside the nine: one that is all overhead, four that nothing was tuned on, and three for memory or FP8."""

import dataclasses
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
import torchvision
import transformers
from torch import Tensor, nn

from benchmarks.stock import STOCK_WORKLOADS, llama1b, model_loss, next_token_labels, padded_tokens, smollm
from benchmarks.workloads import WORKLOADS, Workload

_adamw = partial(torch.optim.AdamW, lr=3e-4)


def _classify(model: nn.Module, x: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy(model(x), labels)


def mlp(size: str, dropout: float) -> Workload:
    model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 64))
    return Workload(model, _adamw, _classify, (torch.randn(8, 64), torch.randint(64, (8,))))


def llama(size: str, dropout: float) -> Workload:
    layers, width, rows, steps = {"tiny": (1, 64, 2, 16), "cpu": (4, 320, 4, 192), "gpu": (12, 1024, 8, 1024)}[size]
    config = transformers.LlamaConfig(
        num_hidden_layers=layers,
        hidden_size=width,
        intermediate_size=3 * width,
        num_attention_heads=width // 64,
        vocab_size=4000,
        use_cache=False,
    )
    tokens = torch.randint(4000, (rows, steps))
    model = transformers.LlamaForCausalLM(config)
    return Workload(model, _adamw, lambda m, x: m(input_ids=x, labels=x).loss, (tokens,), 1.0)


def t5(size: str, dropout: float) -> Workload:
    """T5-small on padded sources and targets. Its attention has a learned bias."""
    rows, steps = {"tiny": (2, 16), "cpu": (4, 128), "gpu": (32, 512)}[size]
    changes: dict[str, Any] = {"num_layers": 1, "d_model": 32, "d_ff": 64, "vocab_size": 97} if size == "tiny" else {}
    config = transformers.T5Config(dropout_rate=dropout, decoder_start_token_id=0, use_cache=False, **changes)
    tokens, mask = padded_tokens(config.vocab_size, rows, steps)
    labels = next_token_labels(*padded_tokens(config.vocab_size, rows, steps // 2))
    return Workload(transformers.T5ForConditionalGeneration(config), _adamw, model_loss, (tokens, labels, mask), 1.0)


def flan(size: str, dropout: float) -> Workload:
    """FLAN-T5-small, on so few tokens that its gradients take nearly all the memory."""
    sizes = {"d_ff": 1024, "num_layers": 8, "num_heads": 6, "feed_forward_proj": "gated-gelu"}
    sizes |= {"num_layers": 1, "d_model": 32, "d_ff": 64, "vocab_size": 97} if size == "tiny" else {}
    config = transformers.T5Config(
        dropout_rate=dropout, decoder_start_token_id=0, use_cache=False, tie_word_embeddings=False, **sizes
    )
    batch = torch.randint(config.vocab_size, (4, 24)), torch.randint(config.vocab_size, (4, 8))
    return Workload(transformers.T5ForConditionalGeneration(config), _adamw, model_loss, batch, 1.0)


def vit(size: str, dropout: float) -> Workload:
    """ViT-Small, with patches of 16 by 16."""
    layers, rows, side = {"tiny": (1, 2, 32), "cpu": (12, 4, 224), "gpu": (12, 256, 224)}[size]
    config = transformers.ViTConfig(
        num_hidden_layers=layers,
        hidden_size=384,
        intermediate_size=1536,
        num_attention_heads=6,
        image_size=side,
        num_labels=1000,
    )
    batch = torch.randn(rows, 3, side, side), torch.randint(1000, (rows,))
    model = transformers.ViTForImageClassification(config)
    return Workload(model, _adamw, lambda m, x, y: m(pixel_values=x, labels=y).loss, batch, 1.0)


def mobilenet(size: str, dropout: float) -> Workload:
    rows, side = {"tiny": (2, 32), "cpu": (16, 128), "gpu": (256, 224)}[size]
    batch = torch.randn(rows, 3, side, side), torch.randint(1000, (rows,))
    return Workload(torchvision.models.mobilenet_v2(dropout=dropout), _adamw, _classify, batch)


USUAL_WORKLOADS = WORKLOADS | STOCK_WORKLOADS
EVERY_WORKLOAD = USUAL_WORKLOADS | {
    build.__name__: build for build in (mlp, llama, t5, vit, mobilenet, smollm, flan, llama1b)
}


def build(name: str, size: str, dropout: float, device: str, batches: int = 1) -> Workload:
    """The same weights and batch in every process. The batch is repeated `batches` times."""
    torch.manual_seed(0)
    workload = EVERY_WORKLOAD[name](size, dropout)
    workload.model.to(device).train()
    return dataclasses.replace(workload, batch=tuple(torch.cat([x] * batches).to(device) for x in workload.batch))
