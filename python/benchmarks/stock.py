"""Hugging Face models in their stock configurations, on padded batches. Only size "tiny" shrinks a model.

As under the `Trainer`, they keep no cache of keys and values.
"""

from typing import Any

import torch
import transformers
from torch import Tensor, nn

from benchmarks.workloads import Workload, adamw

IGNORED_LABEL = -100
_TINY: dict[str, Any] = {"num_hidden_layers": 2, "hidden_size": 32, "num_attention_heads": 4, "vocab_size": 97}
_SMOLLM2_135M: dict[str, Any] = {
    "num_hidden_layers": 30,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "vocab_size": 49152,
    "max_position_embeddings": 8192,
    "rope_parameters": {"rope_type": "default", "rope_theta": 100000.0},
}


def llama_config(**changes: Any) -> transformers.LlamaConfig:
    """That of Llama 3.2 1B, whose 32 heads share 8 keys and values."""
    rope = {"factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8192}
    stock = {
        "num_hidden_layers": 16,
        "hidden_size": 2048,
        "intermediate_size": 8192,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "vocab_size": 128256,
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-5,
        "rope_parameters": {"rope_type": "llama3", "rope_theta": 500000.0, **rope},
        "tie_word_embeddings": True,
    }
    return transformers.LlamaConfig(**stock | changes)


def padded_tokens(vocab: int, rows: int, steps: int) -> tuple[Tensor, Tensor]:
    """Tokens and their mask, as a tokenizer pads them: the first row is full, and the last has only half."""
    lengths = torch.linspace(steps, steps // 2, rows).long()
    mask = (torch.arange(steps) < lengths[:, None]).long()
    return torch.randint(1, vocab, (rows, steps)) * mask, mask


def next_token_labels(tokens: Tensor, mask: Tensor) -> Tensor:
    return tokens.masked_fill(mask == 0, IGNORED_LABEL)


def model_loss(model: nn.Module, tokens: Tensor, labels: Tensor, mask: Tensor | None = None) -> Tensor:
    loss: Tensor = model(input_ids=tokens, attention_mask=mask, labels=labels).loss
    return loss


def _language_modelling(model: nn.Module, vocab: int, rows: int, steps: int) -> Workload:
    tokens, mask = padded_tokens(vocab, rows, steps)
    return Workload(model, adamw, model_loss, (tokens, next_token_labels(tokens, mask), mask), 1.0)


def gpt2(size: str, dropout: float) -> Workload:
    """GPT-2 124M, with dropout in its attention too."""
    rows, steps = {"tiny": (2, 16), "cpu": (2, 256), "gpu": (16, 1024)}[size]
    changes = _TINY | {"bos_token_id": 0, "eos_token_id": 0} if size == "tiny" else {}
    rates = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), dropout)
    config = transformers.GPT2Config(use_cache=False, **rates, **changes)
    return _language_modelling(transformers.GPT2LMHeadModel(config), config.vocab_size, rows, steps)


def bert(size: str, dropout: float) -> Workload:
    """BERT-base, which sorts texts into two classes."""
    rows, steps = {"tiny": (4, 16), "cpu": (4, 128), "gpu": (32, 512)}[size]
    changes = _TINY | {"intermediate_size": 64} if size == "tiny" else {}
    config = transformers.BertConfig(hidden_dropout_prob=dropout, attention_probs_dropout_prob=dropout, **changes)
    tokens, mask = padded_tokens(config.vocab_size, rows, steps)
    batch = tokens, torch.randint(2, (rows,)), mask
    return Workload(transformers.BertForSequenceClassification(config), adamw, model_loss, batch, 1.0)


def lora(size: str, dropout: float) -> Workload:
    """LoRA of rank 8 in fp32, on the queries and values of a frozen Llama in bf16: SmolLM2 135M, or Llama 3.2 1B."""
    import peft  # Only here, so that the other workloads run without it.

    changes, rows, steps = {
        "tiny": (_TINY | {"intermediate_size": 64, "num_key_value_heads": 2}, 2, 16),
        "cpu": (_SMOLLM2_135M, 2, 256),
        "gpu": ({}, 4, 1024),
    }[size]
    config = llama_config(use_cache=False, **changes)
    base = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model = peft.get_peft_model(base, peft.LoraConfig(task_type="CAUSAL_LM", lora_dropout=dropout))
    return _language_modelling(model, config.vocab_size, rows, steps)


def smollm(size: str, dropout: float) -> Workload:
    """All of SmolLM2 135M, on one text with no padding. It has no dropout."""
    changes, rows, steps = {
        "tiny": (_TINY | {"intermediate_size": 64, "num_key_value_heads": 2}, 1, 16),
        "cpu": (_SMOLLM2_135M, 1, 2048),
        "gpu": (_SMOLLM2_135M, 16, 2048),
    }[size]
    config = llama_config(use_cache=False, **changes)
    tokens = torch.randint(config.vocab_size, (rows, steps))
    return Workload(transformers.LlamaForCausalLM(config), adamw, model_loss, (tokens, tokens), 1.0)


def llama1b(size: str, dropout: float) -> Workload:
    """All of Llama 3.2 1B, with no padding. At size "cpu" it has two of its layers."""
    changes, rows, steps = {
        "tiny": (_TINY | {"intermediate_size": 64, "num_key_value_heads": 2}, 2, 16),
        "cpu": ({"num_hidden_layers": 2}, 1, 1024),
        "gpu": ({}, 4, 2048),
    }[size]
    config = llama_config(use_cache=False, **changes)
    tokens = torch.randint(config.vocab_size, (rows, steps))
    return Workload(transformers.LlamaForCausalLM(config), adamw, model_loss, (tokens, tokens), 1.0)


STOCK_WORKLOADS = {build.__name__: build for build in (gpt2, bert, lora)}
