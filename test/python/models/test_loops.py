"""The five example loops, each against a plain fp32 loop that is written here."""

import copy
import re

import pytest
import torch
from torch.utils._pytree import tree_map

import ampc
from examples.loops import bilstm, classifier, detector, gan, parser
from support import assert_identical, eager_step, relative_error

pytestmark = pytest.mark.filterwarnings("ignore::ampc.FallbackWarning")
both_precisions = pytest.mark.parametrize("mixed", [False, True], ids=["f32", "f16"])


@pytest.fixture(autouse=True)
def _fresh_dynamo():
    torch.compiler.reset()


class Twin:
    """An eager copy of a model, which takes a step whenever the model has taken one."""

    def __init__(self, model):
        self._model, self.model = model, copy.deepcopy(model)
        self._start, self._latest = self._floats(model), copy.deepcopy(list(model.parameters()))
        self._updates = 0

    @staticmethod
    def _floats(model):
        return {name: x.clone() for name, x in model.state_dict().items() if x.is_floating_point()}

    def is_behind(self):
        before, self._latest = self._latest, copy.deepcopy(list(self._model.parameters()))
        has_moved = not all(map(torch.equal, self._latest, before))
        self._updates += has_moved
        return has_moved

    def assert_same_updates(self, mixed):
        """Compares how far the tensors have moved, since the weights would agree with no training at all."""
        assert self._updates >= 4
        for kind in (self.model.named_parameters(), self.model.named_buffers()):
            names = [name for name, _ in kind if name in self._start]
            found, expected = (
                {name: model.state_dict()[name] - self._start[name] for name in names}
                for model in (self._model, self.model)
            )
            if any(change.any() for change in (*found.values(), *expected.values())):
                assert relative_error(found, expected) < (0.03 if mixed else 1e-3)


def batch_of(example, device):
    return tree_map(lambda x: x.to(device), example.make_batch(torch.device("cpu")))


def windows_of(example, device, size, count=8):
    return [[batch_of(example, device) for _ in range(size)] for _ in range(count)]


@both_precisions
def test_classifier(device, mixed, tmp_path):
    model, level = classifier.make_model().to(device), "O2" if mixed else "O0"
    twin, stopped = Twin(model), copy.deepcopy(model)
    optimizer = classifier.make_optimizer(twin.model)
    batches = [batch_of(classifier, device) for _ in range(12)]
    for done, _ in enumerate(classifier.train(model, batches, tmp_path / "whole.pt", level), 1):
        if twin.is_behind():
            eager_step(classifier.loss_fn, twin.model, optimizer, *batches[done - 2 : done], max_grad_norm=1.0)
    twin.assert_same_updates(mixed)

    resumed = classifier.make_model().to(device)
    list(classifier.train(stopped, batches[:5], tmp_path / "parts.pt", level))
    list(classifier.train(resumed, batches[5:], tmp_path / "parts.pt", level))
    assert_identical(resumed.state_dict(), model.state_dict())


@both_precisions
def test_bilstm(device, mixed):
    model, windows = bilstm.Classifier().to(device), windows_of(bilstm, device, 2)
    assert len({batch[0].shape for window in windows for batch in window}) > 3
    twin = Twin(model)
    optimizer = bilstm.Lars(twin.model.parameters())
    for window, _ in zip(windows, bilstm.train(model, windows, "O2" if mixed else "O0"), strict=True):
        if twin.is_behind():
            eager_step(bilstm.loss_fn, twin.model, optimizer, *window, max_grad_norm=bilstm.MAX_GRAD_NORM)
    twin.assert_same_updates(mixed)


@both_precisions
def test_gan(device, mixed):
    models, batches = gan.make_models().to(device), [batch_of(gan, device) for _ in range(8)]
    twins = {name: Twin(models[name]) for name in gan.LOSSES}
    optimizers = {name: gan.make_optimizer(twin.model) for name, twin in twins.items()}
    networks = twins["generator"].model, twins["discriminator"].model
    for batch, _ in zip(batches, gan.train(models, batches, mixed), strict=True):
        for name, twin in twins.items():
            if twin.is_behind():
                arguments = twin.model, optimizers[name], (gan.LOSSES[name], *networks, *batch)
                eager_step(lambda _, loss_fn, *rest: loss_fn(*rest), *arguments, max_grad_norm=gan.MAX_GRAD_NORM)
    for twin in twins.values():
        twin.assert_same_updates(mixed)


@both_precisions
def test_detector(device, mixed):
    model, batches = detector.Detector().to(device), [batch_of(detector, device) for _ in range(8)]
    twin = Twin(model)
    optimizer = detector.make_optimizer(twin.model)

    def train():
        for iteration, _ in enumerate(detector.train(model, batches, "O1" if mixed else "O0")):
            if twin.is_behind():
                detector.set_rate(optimizer, iteration)
                eager_step(detector.loss_fn, twin.model, optimizer, batches[iteration])

    with pytest.warns(ampc.FallbackWarning, match=r"(?s)(?=.*deform_conv2d)(?=.*detector\.py:\d+)"):
        train()
    twin.assert_same_updates(mixed)


@both_precisions
def test_parser(device, mixed):
    model, batches = parser.Parser().to(device), [batch_of(parser, device) for _ in range(18)]
    twin = Twin(model)
    schedule = parser.make_schedule(twin.model)
    for done, _ in enumerate(parser.train(model, batches, "O2" if mixed else "O0"), 1):
        if twin.is_behind():
            window = batches[done - parser.ACCUMULATE : done]
            eager_step(parser.loss_fn, twin.model, schedule.optimizer, *window, max_grad_norm=parser.MAX_GRAD_NORM)
            schedule.step()
    twin.assert_same_updates(mixed)


@pytest.mark.parametrize("example", [bilstm, classifier, detector, gan, parser], ids=lambda module: module.__name__)
def test_the_program_learns(example, capsys):
    example.main()
    losses = re.findall(r"loss ([\d.]+) to ([\d.]+)", capsys.readouterr().out)
    assert float(losses[-1][1]) < 0.7 * float(losses[0][0])
