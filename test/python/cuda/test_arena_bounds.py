"""Each simulated launch stays within its own buffers, although one allocation holds them all."""

import math
import re

import pytest
import torch
import torch.nn.functional as F
import transformers
from simulator import FaultError

import ampc
from support import Weights, sgd_step

WIDTHS = {"i1": 1, "f16": 2, "bf16": 2, "f32": 4, "i32": 4, "i64": 8}


def bytes_of(tensor_type):
    *shape, element = tensor_type.split("x")
    return math.prod(map(int, shape)) * WIDTHS[element]


def buffers_of_launches(planned):
    """For each launch of `train`, in order, the (offset, size) of its operands and results in the arena."""
    (train,) = re.findall(r"func\.func @train\(.*?\n  }", planned, re.DOTALL)
    buffers, launches, members_left, of_loop = {}, [], 0, []
    for indent, left, op, rest in re.findall(r"^( *)(%.*?) = (amp\.\w+)(.*)", train, re.MULTILINE):
        operands, results = re.findall(r"%[\w#]+", rest), left.split(", ")
        if op == "amp.strided":
            buffers[left] = buffers.get(operands[0])
        if not (places := re.search(r"amp\.buffer_assignment = \[(.*?)\]", rest)):
            continue
        if several := re.fullmatch(r"(%\w+):(\d+)", left):
            results = [f"{several[1]}#{index}" for index in range(int(several[2]))]
        types = re.findall(r"tensor<(\w+)>", rest)[-len(results) :]
        for result, place, tensor_type in zip(results, places[1].split(", "), types, strict=True):
            buffers[result] = (int(place), bytes_of(tensor_type)) if place.isdigit() else None
        if op == "amp.loop":
            assert rest.startswith(" 1 "), "the launches of a loop are listed once"
            of_loop = list(filter(None, map(buffers.get, operands + results)))
        if key := re.search(r" random (%[\w#]+)", rest):
            launches.append([buffers[key[1]]])  # The kernel of cuDNN's dropout mask.
        if op == "amp.launch":
            if not members_left:
                launches.append([])
                batch = re.search(r"amp\.batch = (\d+)", rest)
                members_left = int(batch[1]) if batch else 1
            members_left -= 1
            launches[-1] += filter(None, map(buffers.get, operands + results))
            launches[-1] += of_loop if len(indent) > 4 else []
    return launches


def step_within_buffers(card, step, *batch, shorten=0):
    step(*batch)
    planned = step.ir("amp-plan-memory")
    size = int(re.search(r"amp\.arena_bytes = (\d+)", planned)[1])
    (arena,) = (loan for loan in card.library.latest_scratch if loan.size == size)
    before, launches = card["kernelsRun"], buffers_of_launches(planned)
    for number, buffers in enumerate(launches, before + 1):
        arena.confine(number, [(offset, size - shorten) for offset, size in buffers])
    step(*batch)
    assert card["kernelsRun"] - before == len(launches)


def odd_layers(model, tokens):
    """Products between the layers make each of them read and write the arena."""
    table, mix, gain = model.w
    x = F.embedding(tokens, table) @ mix
    x = F.layer_norm(x, gain.shape, gain, gain) @ mix
    x = F.dropout(x.softmax(-1) + x.mean(0), 0.1).t().tanh().t() @ mix
    x = (x.t() + gain[:, None]).contiguous().sin()
    return F.cross_entropy(mix @ x, torch.zeros(len(gain), dtype=torch.int64))


def odd_step(columns, **options):
    return sgd_step(odd_layers, Weights(torch.randn(11, columns), torch.eye(columns), torch.ones(columns)), **options)


@pytest.mark.parametrize("opt_level", ["O0", "O2"])
@pytest.mark.parametrize(("rows", "columns"), [(1, 1), (3, 7), (33, 12), (67, 65), (5, 257), (130, 40)])
def test_tails(rows, columns, opt_level, card):
    step_within_buffers(card, odd_step(columns, opt_level=opt_level), torch.randint(11, (rows,)))


@pytest.mark.parametrize("opt_level", ["O0", "O2"])
def test_gpt_of_odd_sizes(opt_level, card):
    sizes = {"n_layer": 1, "n_embd": 24, "n_head": 3, "vocab_size": 1001, "bos_token_id": 0, "eos_token_id": 0}
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes))
    optimizer = torch.optim.AdamW(model.parameters())
    step = ampc.compile_step(lambda model, x: model(x, labels=x).loss, model, optimizer, opt_level=opt_level)
    step_within_buffers(card, step, torch.randint(1001, (3, 13)))


def test_one_byte_too_far_fails(card):
    with pytest.raises(FaultError, match="in none of the launch's buffers"):
        step_within_buffers(card, odd_step(7), torch.randint(11, (3,)), shorten=1)
