"""Models that FSDP2 has sharded, through compile_step on two ranks."""

import copy
import warnings

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard

import ampc
from support import assert_identical, eager_step, relative_error, spoiled


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(32, 65), nn.Linear(65, 32)

    def forward(self, x):
        return x + self.down(F.gelu(self.up(x)))


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(32, 32), Block(), Block(), nn.Linear(32, 5))


def sharded(model, blocks=None):
    mesh = dist.device_mesh.init_device_mesh("cpu", (2,))
    for module in *(model[1:3] if blocks is None else blocks), model:
        fully_shard(module, mesh=mesh)
    return model


def classify(model, x, labels):
    return F.cross_entropy(model(x).float(), labels)


def make_batch():
    return torch.randn(8, 32), torch.randint(5, (8,))


def share(batch):
    return [tensor.chunk(2)[dist.get_rank()] for tensor in batch]


def weights_of(model):
    return {
        name: (x.full_tensor() if hasattr(x, "full_tensor") else x).clone() for name, x in model.state_dict().items()
    }


def error_of_updates(model, twin, start):
    return relative_error(
        *({name: x.float() - start[name] for name, x in weights_of(m).items()} for m in (model, twin))
    )


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)


def as_one_process(rank, level, accumulate):
    model, twin = sharded(network()), network()
    start, reference = weights_of(twin), sgd(twin)
    warnings.simplefilter("error", ampc.FallbackWarning)
    step = ampc.compile_step(classify, model, sgd(model), opt_level=level, max_grad_norm=0.5, accumulate=accumulate)
    tolerance = 1e-4 if level == "O0" else 0.02
    for _ in range(3):
        batches = [make_batch() for _ in range(accumulate)]
        assert [step(*(spoiled(share(x)) if rank else share(x))) for x in batches][-1].skipped
        result = [step(*share(batch)) for batch in batches][-1]
        norm = eager_step(classify, twin, reference, *batches, max_grad_norm=0.5)
        assert result.grad_norm == pytest.approx(norm, rel=tolerance)
        with torch.no_grad():
            assert relative_error(model(batches[0][0]), twin(batches[0][0])) < tolerance
    assert error_of_updates(model, twin, start) < tolerance
    assert step.explain(quiet=True).compiled_share == 1
    return {event.cause for event in step.overflows}


@pytest.mark.parametrize(("level", "accumulate"), [("O0", 1), ("O0", 2), ("O2", 1)])
def test_two_ranks_match_one_process(world_on, level, accumulate):
    assert world_on("gloo").run(as_one_process, level, accumulate) == (set(), {"non-finite in fp32 too"})


def overflowing(rank):
    warnings.simplefilter("ignore", ampc.OverflowWarning)
    model, twin = network(), network()
    for each in model, twin:
        each[1].up.weight.data *= 3e5
        each[1].down.weight.data /= 3e5
    start, batch = weights_of(twin), make_batch()
    step = ampc.compile_step(classify, sharded(model), torch.optim.SGD(model.parameters(), 1e-12), dtype=torch.float16)
    skips = 0
    while (result := step(*share(batch))).skipped and skips < 40:
        assert_identical(weights_of(model), start)
        skips += 1
    assert result.grad_norm == pytest.approx(eager_step(classify, twin, sgd(twin), batch), rel=0.02)
    assert "1.up#0" in step.state_dict()["rest"][0]["repairs"]
    return skips


def test_an_overflow_within_a_freed_block_is_named_and_repaired(world_on):
    assert len(set(world_on("gloo").run(overflowing))) == 1


def resumed(rank, folder, dtype):
    def begin():
        model = sharded(network().to(dtype))
        optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
        return model, optimizer, ampc.compile_step(classify, model, optimizer, accumulate=2)

    def state_of(model, optimizer, step):
        return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True), step=step.state_dict())

    first, batches = begin(), [(x.to(dtype), labels) for x, labels in (make_batch() for _ in range(8))]
    for batch in batches[:3]:
        first[2](*share(batch))
    dcp.save(state_of(*first), checkpoint_id=folder)
    dcp.load(state := state_of(*(second := begin())), checkpoint_id=folder)
    set_state_dict(*second[:2], model_state_dict=state["model"], optim_state_dict=state["optimizer"])
    second[2].load_state_dict(state["step"])
    for batch in batches[3:]:
        for _, _, step in first, second:
            assert not step(*share(batch)).skipped
    assert_identical(weights_of(second[0]), weights_of(first[0]))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_distributed_checkpoint_resumes_bit_for_bit(world_on, tmp_path, dtype):
    world_on("gloo").run(resumed, tmp_path, dtype)


def llama(rank, checkpoints):
    import transformers

    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    twin = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=50, tie_word_embeddings=True, **sizes))
    model, start, reference = copy.deepcopy(twin), weights_of(twin), sgd(twin)
    if checkpoints:
        model.gradient_checkpointing_enable()

    def loss_fn(model, tokens):
        return model(tokens, labels=tokens).loss

    step = ampc.compile_step(loss_fn, sharded(model, model.model.layers), sgd(model))
    for length in 9, 9, 12:
        step(*share(batch := (torch.randint(50, (4, length)),)))
        eager_step(loss_fn, twin, reference, batch)
    assert error_of_updates(model, twin, start) < 0.02
    return step.explain(quiet=True).compiled_share


@pytest.mark.parametrize("checkpoints", [False, True])
def test_a_stock_llama(world_on, checkpoints):
    assert min(world_on("gloo").run(llama, checkpoints)) > 0.99


def refusals(rank, folder):
    model, batch = sharded(network()), make_batch()
    with pytest.raises(ampc.Error, match=r"test_fsdp.py:\d+: FSDP gathers and frees .* cannot be one program"):
        ampc.compile_step(classify, model, sgd(model), fullgraph=True)
    step = ampc.compile_step(classify, model, sgd(model))
    for call in step.check, step.profile, lambda *batch: step.export(folder, *batch):
        with pytest.raises(ampc.Error, match="needs all of the model's weights at once"):
            call(*batch)
    with pytest.raises(RuntimeError, match=r"shapes cannot be multiplied|same reduction dim"):
        step(batch[0][:, 1:], batch[1])
    assert not step(*batch).skipped


def test_what_needs_the_whole_model_is_refused_and_an_error_harms_nothing(world_on, tmp_path):
    world_on("gloo").run(refusals, tmp_path)
