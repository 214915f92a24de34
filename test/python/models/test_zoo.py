"""Models of torchvision and transformers, each chosen for an op or a habit that the others lack."""

import pytest
import torch
import torch.nn.functional as F
import transformers
from torchvision import models

from support import sgd_step

TEXT = {
    "vocab_size": 97,
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "intermediate_size": 64,
    "pad_token_id": 0,
}


def vision(model, side=32):
    return lambda m, x, y: F.cross_entropy(m(x), y), model, (torch.randn(3, 3, side, side), torch.tensor([0, 3, 1]))


def language(name, **settings):
    kind = getattr(transformers, name)
    mask = torch.arange(12) < torch.tensor([[12], [7]])
    return (
        lambda m, x, mask: m(input_ids=x, attention_mask=mask, labels=x).loss,
        kind(kind.config_class(**settings)),
        (torch.randint(3, 97, (2, 12)), mask.long()),
    )


def segformer():
    config = transformers.SegformerConfig(depths=[1] * 4, hidden_sizes=[8, 16, 40, 32], decoder_hidden_size=16)
    batch = torch.randn(2, 3, 64, 64), torch.randint(2, (2, 64, 64))
    return lambda m, x, y: m(x, labels=y).loss, transformers.SegformerForSemanticSegmentation(config), batch


BLOCKS = [models.convnext.CNBlockConfig(16, 32, 1), models.convnext.CNBlockConfig(32, None, 2)]
ZOO = {
    # At a side of 32 its last batch norms see three numbers each, and magnify rounding beyond the tolerance.
    "mobilenet": lambda: vision(models.mobilenet_v3_small(width_mult=0.25, num_classes=4), side=64),
    "densenet": lambda: vision(models.DenseNet(4, (2, 2), 8, num_classes=4)),
    "convnext": lambda: vision(models.ConvNeXt(BLOCKS, 0.3, 0.5, 4)),
    "swin": lambda: vision(models.SwinTransformer([2, 2], 8, [2, 1], [2, 2], [3, 3], num_classes=4)),
    "segformer": segformer,
    "deberta": lambda: language("DebertaV2ForMaskedLM", relative_attention=True, pos_att_type=["p2c", "c2p"], **TEXT),
    "gemma": lambda: language("Gemma2ForCausalLM", num_key_value_heads=2, head_dim=8, sliding_window=5, **TEXT),
    "t5": lambda: language(
        "T5ForConditionalGeneration", vocab_size=97, d_model=16, d_ff=24, num_layers=1, decoder_start_token_id=0
    ),
}


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
@pytest.mark.parametrize("name", ZOO)
def test_gradients_and_buffers(name):
    loss_fn, model, batch = ZOO[name]()
    report = sgd_step(loss_fn, model.train(), opt_level="O0").check(*batch)
    assert report, report
    assert report.tolerance == 1e-4, report


def test_hooks_that_a_model_adds_on_its_first_call_take_no_second_trace():
    loss_fn, model, batch = segformer()
    step = sgd_step(loss_fn, model)
    step(*batch), step(*batch)
    assert len(step._loop.whole.plans.traces) == 1
    assert any(module._forward_hooks for module in model.modules())
