"""`ampc.amp` serves a model however the loop enters it, and leaves it an ordinary module."""

import copy
import inspect
import io
import pickle
import threading
import types

import pytest
import torch
from torch import nn
from torch.jit._script import script
from torch.jit._trace import trace
from torch.utils.checkpoint import checkpoint

import ampc
from ampc import amp
from ampc._native.runtime import Program
from support import relative_error

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.trunk = nn.Sequential(nn.Linear(8, 16, bias=False), nn.BatchNorm1d(16), nn.Tanh())
        self.head, self.mix = nn.Linear(16, 4), nn.Parameter(torch.randn(4, 4))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.head(self.trunk(x)) @ self.mix

    def loss(self, x):
        return (self.forward(x) @ self.mix).square().mean()

    def _penalty(self, x):
        return (x[:, :4] @ self.mix).square().mean()

    def load_statistics(self, mean):
        self.trunk[1].running_mean.copy_(mean)

    @torch.jit.export
    def width(self) -> int:
        return self.mix.size(0)

    def apply_to_self(self, function, x):
        return function(self, x * 1)

    def fit(self, optimizer, batches):
        for x in batches:
            update(self.loss(x), optimizer)


class Proxy:
    """It poses as its module, and runs the head itself."""

    def __init__(self, inner):
        vars(self)["inner"] = inner

    def __getattr__(self, name):
        return getattr(self.inner, name)

    def __call__(self, x):
        return self.head(self.trunk(x))

    __class__ = property(lambda self: Net)


def update(loss, optimizer):
    optimizer.zero_grad()
    with amp.scale_loss(loss, optimizer) as scaled:
        scaled.backward()
    optimizer.step()


def replicate(model):
    """As `DataParallel` does, with other weights."""
    replicas = {module: module._replicate_for_data_parallel() for module in model.modules()}
    for module, replica in replicas.items():
        replica._modules.update({name: replicas[child] for name, child in module.named_children()})
        vars(replica).update({name: 2 * weight for name, weight in module.named_parameters(recurse=False)})
        vars(replica).update({name: None for name, weight in module._parameters.items() if weight is None})
    return replicas[model]


def on_a_thread(function):
    results = []
    thread = threading.Thread(target=lambda: results.append(function()))
    thread.start()
    thread.join()
    return results[0]


WAYS = {
    "call": lambda model, x: model(x).square().mean(),
    "forward": lambda model, x: model.forward(x).square().mean(),
    "method": lambda model, x: model.loss(x),
    "private method": lambda model, x: model._penalty(x),
    "parts": lambda model, x: model.head(model.trunk(x)).square().mean(),
    "proxy": lambda model, x: Proxy(model)(x).square().mean(),
    "replica": lambda model, x: on_a_thread(lambda: replicate(model)(x)).square().mean(),
    "twice": lambda model, x: (model(x) * model(x.flip(1))).mean(),
}


@pytest.mark.parametrize("way", WAYS)
def test_each_way_in_is_compiled_and_trains_as_eager(way, device):
    model, batches = Net().to(device), [torch.randn(size, 8).to(device) for size in (6, 9, 7)]
    twin, start = copy.deepcopy(model), copy.deepcopy(model.state_dict())
    optimizer, reference = (torch.optim.SGD(side.parameters(), 0.01) for side in (model, twin))
    amp.initialize(Proxy(model) if way == "proxy" else model, optimizer, loss_scale=64)
    for x in batches:
        update(WAYS[way](model, x), optimizer)
        reference.zero_grad()
        WAYS[way](twin, x).backward()
        reference.step()
    found, expected = ({name: p - start[name] for name, p in side.named_parameters()} for side in (model, twin))
    assert 1e-5 < relative_error(found, expected) < 5e-3
    assert relative_error(model.state_dict(), twin.state_dict()) < 1e-3
    assert ampc.explain(WAYS[way], model, batches[0], quiet=True).compiled_share == 1


def test_the_loop_may_be_a_method():
    model, batches = Net(), torch.randn(3, 6, 8)
    twin = copy.deepcopy(model)
    amp.initialize([], enabled=False)
    twin.fit(torch.optim.SGD(twin.parameters(), 0.01), batches)
    model, optimizer = amp.initialize(model, torch.optim.SGD(model.parameters(), 0.01), loss_scale=64)
    model.fit(optimizer, [batches[0], batches[0] / 0, *batches[1:]])
    assert 0 < relative_error(model.state_dict(), twin.state_dict()) < 1e-3


def test_a_skip_keeps_the_statistics_that_a_method_has_loaded():
    model = Net()
    model, optimizer = amp.initialize(model, torch.optim.SGD(model.parameters()), verbosity=0)
    model.load_statistics(torch.full((16,), 7.0))
    loss = model.loss(torch.randn(6, 8))
    model._penalty(torch.randn(6, 8))
    update(loss * 1e30, optimizer)
    assert model.trunk[1].running_mean.tolist() == [7] * 16


@pytest.mark.parametrize("scales", [True, False])
def test_a_loop_in_which_nothing_was_compiled_says_so(scales):
    model = Net()
    model, optimizer = amp.initialize(model, torch.optim.SGD(model.parameters()))
    loss = (torch.randn(3, 4) @ model.mix).sum()
    if not scales:
        loss.backward()
    with pytest.warns(ampc.FallbackWarning, match=r"test_amp_entries\.py:\d+: nothing was compiled"):
        update(loss, optimizer) if scales else optimizer.step()


def through_torch_save(model):
    file = io.BytesIO()
    torch.save(model, file)
    assert b"ampc" not in file.getvalue()
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


EXPORTS = {
    "deepcopy": lambda model, x: copy.deepcopy(model),
    "pickle": lambda model, x: pickle.loads(pickle.dumps(model)),
    "torch.save": lambda model, x: through_torch_save(model),
    "trace": trace,
    "script": lambda model, x: script(model),
    "export": lambda model, x: torch.export.export(model, (x,)).module(),
    "strict export": lambda model, x: torch.export.export(model, (x,), strict=True).module(),
    "fx": lambda model, x: copy.deepcopy(torch.fx.symbolic_trace(model)),
}


@pytest.mark.filterwarnings("error::torch.jit.TracerWarning")
@pytest.mark.parametrize("by_a_method", [False, True])
@pytest.mark.parametrize("way", EXPORTS)
def test_copies_and_exports_are_plain_f32(way, by_a_method):
    model, x = Net().eval(), torch.randn(5, 8)
    expected = model(x)
    amp.initialize(model, opt_level="O2")
    assert not torch.equal(model(x), expected)
    example = torch.randn(5, 8)
    exported = model.apply_to_self(EXPORTS[way], example) if by_a_method else EXPORTS[way](model, example)
    torch.testing.assert_close(exported(x), expected, rtol=1e-6, atol=1e-6)


def test_onnx_export():
    from onnx.reference import ReferenceEvaluator

    model, x = Net().eval(), torch.randn(5, 8)
    expected = model(x)
    amp.initialize(model)(x)
    exported = torch.onnx.export(model, (x,), input_names=["x"], dynamo=True, verbose=False).model_proto
    (found,) = ReferenceEvaluator(exported).run(None, {"x": x.numpy()})
    torch.testing.assert_close(torch.from_numpy(found), expected)


def test_the_model_stays_an_ordinary_module():
    model = nn.ModuleList([Net(), nn.LSTM(4, 4), nn.utils.parametrizations.weight_norm(nn.Linear(4, 4))])
    before = [dict(vars(module)) for module in model.modules()]
    amp.initialize(model)
    assert type(model[0]) is Net
    assert isinstance(model[0].loss, types.MethodType)
    assert inspect.signature(model[0].forward) == inspect.signature(Net().forward)
    twin = copy.deepcopy(model)
    nn.init.zeros_(model[2].bias)
    assert torch.allclose(twin[2](torch.zeros(1, 4)), twin[2].bias)
    assert not any("forward" in vars(module) for module in twin.modules())
    model[0].apply_to_self(lambda net, _: nn.init.orthogonal_(net.mix), 0)
    torch.testing.assert_close(model[0].mix @ model[0].mix.T, torch.eye(4))
    amp._amp_state.handle._deactivate()
    assert [vars(module).keys() for module in model.modules()] == [table.keys() for table in before]


def test_modules_that_copy_their_own_attributes():
    class Doubled(nn.Linear):
        def __init__(self, old):
            vars(self).update(vars(old))

        def forward(self, x):
            return 2 * super().forward(x)

    layer, x = nn.Linear(8, 8), torch.randn(4, 8)
    expected, graph = layer(x), amp.initialize(torch.fx.symbolic_trace(nn.Sequential(layer)))
    assert torch.equal(Doubled(layer)(x), 2 * expected)
    assert all(torch.equal(copied(graph)(x), expected) for copied in (copy.deepcopy, through_torch_save))


class Blocks(nn.Module):
    def __init__(self, call):
        super().__init__()
        block = lambda: nn.Sequential(nn.Linear(8, 64, bias=False), nn.BatchNorm1d(64), nn.GELU(), nn.Linear(64, 8))  # noqa: E731
        self.blocks, self.call = nn.ModuleList(block() for _ in range(2)), call

    def forward(self, x):
        for block in self.blocks:
            x = x + self.call(block, x)
        return x


@pytest.mark.parametrize("place", ["within", "around"])
@pytest.mark.parametrize("is_reentrant", [False, True])
def test_a_checkpoint_keeps_no_activations(is_reentrant, place, device):
    def checkpointed(block, x):
        return checkpoint(block, x, use_reentrant=is_reentrant)

    model = Blocks(checkpointed if place == "within" else lambda block, x: block(x)).to(device)
    twin, x = copy.deepcopy(model), torch.randn(32, 8).to(device).requires_grad_()
    twin.call = lambda block, x: block(x)
    _, optimizer = amp.initialize(model, torch.optim.SGD(model.parameters()), opt_level="O0")
    y = model(x) if place == "within" else checkpointed(model, x)
    pending, pieces = [y.grad_fn], []
    while pending:
        node = pending.pop()
        pieces += [node.piece] if hasattr(node, "piece") else []
        pending += [earlier for earlier, _ in node.next_functions if earlier is not None]
    assert is_reentrant or pieces
    assert not any(piece._kept for piece in pieces)
    with amp.scale_loss(y.square().mean(), optimizer) as loss:
        loss.backward()
    twin(x).square().mean().backward()
    assert relative_error(*({name: p.grad for name, p in side.named_parameters()} for side in (model, twin))) < 1e-4
    if place == "within":
        torch.testing.assert_close(model.state_dict(), twin.state_dict())
    else:
        # The loop's own checkpoint calls the model again, as it does in eager PyTorch.
        assert int(model.blocks[0][1].num_batches_tracked) == 1 + is_reentrant


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.prenet, self.cell, self.out = nn.Linear(4, 4), nn.LSTMCell(5, 8), nn.Linear(8, 1)
        self.postnet = nn.Conv1d(1, 1, 3, padding=1)

    def forward(self, x):
        x, state, frames = self.prenet(x), None, [x.new_zeros(len(x), 1)]
        for t in range(x.shape[1]):
            state = self.cell(torch.cat([x[:, t], frames[-1]], 1), state)
            frames.append(self.out(state[0]))
        return self.postnet(torch.stack(frames[1:], 2))


@pytest.mark.filterwarnings("ignore:.*a loop is long")
@pytest.mark.parametrize("way", ["amp", "compile_step"])
def test_a_decoder_compiles_its_body_and_not_each_length(way, monkeypatch):
    model, sources = Decoder(), set()
    twin, load = copy.deepcopy(model), Program.__init__
    monkeypatch.setattr(Program, "__init__", lambda self, text, *rest: (sources.add(text), load(self, text, *rest))[1])
    optimizer, reference = (torch.optim.SGD(side.parameters(), 0.5) for side in (model, twin))
    if way == "amp":
        amp.initialize(model, optimizer, opt_level="O0")
        step = lambda x: update(model(x).square().mean(), optimizer)  # noqa: E731
    else:
        step = ampc.compile_step(lambda model, x: model(x).square().mean(), model, optimizer, opt_level="O0")
    counts = []
    for length in (5, 3, 6, 7, 4, 9, 8, 12, 40, 11):
        x = torch.randn(3, length, 4)
        step(x)
        reference.zero_grad()
        twin(x).square().mean().backward()
        reference.step()
        counts.append(len(sources))
    assert relative_error(model.state_dict(), twin.state_dict()) < 1e-5
    assert counts[-1] == counts[5], counts
    assert (ampc.explain(model, x, quiet=True) if way == "amp" else step.explain(quiet=True)).compiled_share == 1
