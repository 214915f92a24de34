"""Runs PyTorch's own databases of ops, modules and optimizers through compile_step, beside eager PyTorch.

Each sample is compiled once. It runs on the database's inputs, and then on inputs that are full of zeros, ties and
edges. Every output, gradient, buffer and moment must agree, and so must which of them exist.
"""

import argparse
import contextlib
import copy
import fnmatch
import functools
import itertools
import multiprocessing
import random
import warnings
from collections import Counter
from dataclasses import dataclass
from types import SimpleNamespace
from unittest import mock

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

import ampc
from ampc._native.pairs import as_pairs

# Importing the databases would otherwise forbid later changes to flags such as `torch.backends.mkldnn.enabled`.
with mock.patch("torch.backends.disable_global_flags"):
    from torch.testing._internal import common_methods_invocations, common_modules, common_optimizers

FAILURES = ("WRONG", "CRASH", "EXCEPTION")
# The worst comes first. An entry is skipped if eager PyTorch has no finite, repeatable result for any sample.
STATUSES = (*FAILURES, "refused", "in pieces", "whole", "skipped")
SECONDS_FOR_AN_ENTRY, MOST_ELEMENTS = 600, 200_000
# Beyond this the gradient's norm overflows an f32, and ampc skips the update.
LARGEST = 1e16
# Each draw after the first takes every element from one of these. The narrower ones suit ops with a narrow domain.
EDGES = ((-3, -2, -1, -0.5, 0, 0.5, 1, 2, 3, 6), (-1, -0.0, 0, 1), (0, 0.5, 1), (-0.5, 0, 0.5), (1, 2), (0,), (1,))
# PyTorch leaves open which of equal elements these choose, so they get neither edges nor integers.
OPEN_AT_TIES = {"kthvalue", "msort", "sort", "argsort", "topk", "median", "masked.median", "quantile", "nanquantile"}
# These need an operand in order, which the edges are not.
OPEN_AT_EDGES = OPEN_AT_TIES | {"bucketize", "searchsorted"}
# With no learning rate, the momentum buffer is the gradient.
RECORDER = functools.partial(torch.optim.SGD, lr=0.0, momentum=0.5)


class Case(nn.Module):
    """One call as a model. Its differentiable inputs are parameters, which the batch's tensors cut to size."""

    def __init__(self, function, args, kwargs, optimizer=RECORDER, steps=1, label=""):
        super().__init__()
        self.function, self.optimizer, self.steps = function, optimizer, steps
        self.anchor = nn.Parameter(torch.ones(1, 1))
        leaves, self.spec = pytree.tree_flatten((tuple(args), kwargs))
        self.inputs = {at: x.detach() for at, x in enumerate(leaves) if isinstance(x, Tensor)}
        self.plain = [None if at in self.inputs else x for at, x in enumerate(leaves)]
        self.trained = nn.ParameterDict({str(n): x.clone() for n, x in self.inputs.items() if leaves[n].requires_grad})
        self.label = label + repr(pytree.tree_map_only(Tensor, lambda x: f"T{list(x.shape)}", (*args, kwargs)))

    def _operand(self, at, x):
        if str(at) in self.trained:
            return self.trained[str(at)][tuple(map(slice, x.shape))].clone()
        # Work that no parameter reaches may be left to PyTorch, and would then test nothing.
        return x.clone() if self.trained or not x.numel() else torch.where(self.anchor.sum() > 0, x, x)

    def forward(self, inputs):
        leaves = [self._operand(at, inputs[at]) if at in inputs else x for at, x in enumerate(self.plain)]
        args, kwargs = pytree.tree_unflatten(leaves, self.spec)
        outputs = [y for y in pytree.tree_leaves(self.function(*args, **kwargs)) if isinstance(y, Tensor) and y.numel()]
        return [torch.view_as_real(y.resolve_conj()) if y.is_complex() else y.to_dense() for y in outputs]


def _has_gradient(op):
    return op.supports_autograd and torch.float32 in op.supported_backward_dtypes("cpu")


def _op_cases(op, dtype=torch.float32):
    if dtype in op.supported_dtypes("cpu"):
        trains = dtype.is_floating_point and _has_gradient(op)
        for sample in op.sample_inputs("cpu", dtype, requires_grad=trains, set_seed=False):
            yield Case(op.op, (sample.input, *sample.args), sample.kwargs)


def _integer_cases(op):
    return _op_cases(op, torch.int64)


def _of_pairs(function, is_complex, *args, **kwargs):
    leaves, spec = pytree.tree_flatten((args, kwargs))
    leaves = [torch.complex(*x.unbind(-1)) if is_pairs else x for x, is_pairs in zip(leaves, is_complex, strict=True)]
    args, kwargs = pytree.tree_unflatten(leaves, spec)
    return function(*args, **kwargs)


def _complex_cases(op):
    """The parameters are pairs of floats, since a complex one would keep any step from compiling whole."""
    if torch.complex64 in op.supported_dtypes("cpu"):
        trains = op.supports_autograd and torch.complex64 in op.supported_backward_dtypes("cpu")
        for sample in op.sample_inputs("cpu", torch.complex64, requires_grad=trains, set_seed=False):
            leaves, spec = pytree.tree_flatten(((sample.input, *sample.args), sample.kwargs))
            is_complex = [isinstance(x, Tensor) and x.is_complex() for x in leaves]
            if all(x.layout == torch.strided for x in leaves if isinstance(x, Tensor)):
                pairs = (as_pairs(x) if isinstance(x, Tensor) else x for x in leaves)
                yield Case(functools.partial(_of_pairs, op.op, is_complex), *pytree.tree_unflatten(pairs, spec))


def _then_written(function, x, *args, **kwargs):
    """Writes to the results, which shows in `x` if they are views of it."""
    results = [y for y in pytree.tree_leaves(function(x, *args, **kwargs)) if isinstance(y, Tensor)]
    for number, y in enumerate(results):
        y.mul_(number + 2)
    return x, results


def _shares_memory(op, sample):
    with contextlib.suppress(Exception), torch.no_grad():
        x = sample.input.clone()
        results = pytree.tree_leaves(op(x, *sample.args, **sample.kwargs))
        return any(y.untyped_storage().data_ptr() == x.untyped_storage().data_ptr() for y in results)
    return False


def _write_cases(op):
    """Ops in place, and writes through views."""
    function = op.inplace_variant or op.op
    for sample in op.sample_inputs("cpu", torch.float32, requires_grad=True, set_seed=False):
        if _shares_memory(function, sample):
            yield Case(functools.partial(_then_written, function), (sample.input, *sample.args), sample.kwargs)


def _module_cases(info):
    for training in (True, False)[: 1 + info.train_and_eval_differ]:
        for sample in info.module_inputs_func(info, "cpu", torch.float32, requires_grad=True, training=training):
            made, call = sample.constructor_input, sample.forward_input
            module = info.module_cls(*made.args, **made.kwargs).train(training)
            if info.is_lazy:
                module(*call.args, **call.kwargs)
            yield Case(module, call.args, call.kwargs, label=f"{module.extra_repr()} {training=} ")


def _optimizer_cases(info):
    for sample in common_optimizers._get_optim_inputs_including_global_cliquey_kwargs("cpu", torch.float32, info):
        model = nn.Sequential(nn.Linear(5, 7, bias=False), nn.Tanh(), nn.Linear(7, 3, bias=False))
        optimizer = functools.partial(info.optim_cls, **sample.kwargs)
        yield Case(model, [torch.randn(4, 5)], {}, optimizer, steps=3, label=f"{sample.kwargs} ")


# The results of the `empty` family are whatever was in memory.
_OPS = {op.full_name: op for op in common_methods_invocations.op_db if "empty" not in op.name}
SUITES = {
    "ops": ({name: op for name, op in _OPS.items() if _has_gradient(op)}, _op_cases),
    # Autograd does not know that the results of the `unsafe` ops are views, and so is itself wrong after a write.
    "writes": ({name: op for name, op in _OPS.items() if _has_gradient(op) and "unsafe" not in name}, _write_cases),
    "gradientless": ({name: op for name, op in _OPS.items() if not _has_gradient(op)}, _op_cases),
    "integers": ({name: op for name, op in _OPS.items() if name not in OPEN_AT_TIES}, _integer_cases),
    "complex": (_OPS, _complex_cases),
    "modules": ({info.name: info for info in common_modules.module_db}, _module_cases),
    "optimizers": ({info.name: info for info in common_optimizers.optim_db}, _optimizer_cases),
}


@dataclass(frozen=True)
class Settings:
    # The most for each entry, or None for all.
    samples: int | None = None
    seed: int = 0
    level: str = "O0"
    shapes: int = 1
    device: torch.device | str = "cpu"


@dataclass
class Draw:
    """The inputs of one run, and what eager PyTorch makes of them."""

    label: str
    state: dict
    inputs: dict
    weights: list
    expected: dict | None = None
    # For each of those tensors, how far eager's own rounding moves it.
    noise: dict | None = None


def _weighted_sum(model, inputs, weights):
    outputs = model(inputs)
    loss = sum(((y * weight).sum() for y, weight in zip(outputs, weights, strict=True)), model.anchor.sum())
    return loss, (outputs, [y.requires_grad for y in outputs])


def _eager_step(model, optimizer, *batch):
    extras = []

    def closure():
        optimizer.zero_grad()
        loss, found = _weighted_sum(model, *batch)
        loss.backward()
        extras.append(found)
        return loss

    optimizer.step(closure)
    return SimpleNamespace(extras=extras[0], skipped=False)


class Trainer:
    """Trains a copy of a case: by ampc at some level, or else by PyTorch."""

    def __init__(self, case, level=None, device="cpu", dtype=torch.float32):
        self._model, self._device, self._dtype = copy.deepcopy(case).to(device, dtype), device, dtype
        self._optimizer = case.optimizer(self._model.parameters())
        self._step = functools.partial(_eager_step, self._model, self._optimizer)
        if level:
            self._step = ampc.compile_step(_weighted_sum, self._model, self._optimizer, opt_level=level)

    def _placed(self, x):
        return x.to(self._device, self._dtype if x.dtype == torch.float32 else x.dtype)

    def run(self, draw):
        """Every output, parameter, buffer and moment after each step."""
        self._model.load_state_dict(draw.state)
        for state in self._optimizer.state.values():
            pytree.tree_map_only(Tensor, Tensor.zero_, state)
        batch, seen = pytree.tree_map_only(Tensor, self._placed, (draw.inputs, draw.weights)), {}
        for number in range(self._model.steps):
            result = self._step(*batch)
            outputs, requires_grad = result.extras
            found = {"skipped": torch.tensor(result.skipped), **{f"output {at}": y for at, y in enumerate(outputs)}}
            found |= self._model.state_dict()
            # ampc does not train a parameter that has no elements.
            if all(x.numel() for x in self._model.parameters()):
                found["requires_grad"] = torch.tensor(requires_grad)
            for name, parameter in self._model.named_parameters():
                state = self._optimizer.state.get(parameter, {})
                found |= {f"{key} of {name}": x for key, x in state.items() if isinstance(x, Tensor) and x.numel()}
            seen |= {f"{name} in step {number}": x.detach().to("cpu", copy=True) for name, x in found.items()}
        return seen


def _difference(found, draw, tolerance):
    """The first one, if there is any."""
    for name, want in draw.expected.items():
        got, size = found.get(name), want.double().abs()
        if got is None or got.shape != want.shape:
            return f"{name} is missing, or has another shape"
        if got.dtype != want.dtype:
            return f"{name} is {got.dtype}, not {want.dtype}"
        errors = (got.double() - want.double()).abs()
        allowed = tolerance * (size + size.mean() + 0.05) * want.is_floating_point() + 10 * draw.noise.get(name, 0)
        if not (errors <= allowed).all():
            return f"{name} is off by {errors.max():.2g}, in elements of up to {size.max():.2g}"
    return next((f"{name} should not exist" for name in found if name not in draw.expected), None)


def _noise(case, draw):
    """Where eager's result changes with float64, as for the norm of equal elements, rounding decides it."""
    try:
        precise = Trainer(case, dtype=torch.float64).run(draw)
        return {
            name: (precise[name].double() - x.double()).abs().max().nan_to_num(0, 0)
            for name, x in draw.expected.items()
            if x.numel()
        }
    except Exception:
        return {}


def _is_comparable(x):
    return x.numel() <= MOST_ELEMENTS and (not x.is_floating_point() or (x.double().abs() < LARGEST).all())


def _make_draw(case, shorter, edges):
    """`shorter` maps a size to the one that replaces it. None if eager fails, is random, or is not finite."""
    state, inputs = dict(case.state_dict()), dict(case.inputs)
    for at, x in case.inputs.items():
        if edges and x.dtype == torch.float32 and (str(at) in case.trained or not case.trained):
            inputs[at] = torch.tensor(edges, dtype=x.dtype)[torch.randint(len(edges), x.shape)]
            state |= {f"trained.{at}": inputs[at]} if str(at) in case.trained else {}
    try:
        inputs = {at: x[tuple(slice(shorter.get(n, n)) for n in x.shape)] for at, x in inputs.items()}
        weights = [torch.randn(y.shape) for y in copy.deepcopy(case)(inputs)]
        draw = Draw(f"on {edges or 'its own inputs'}{f' with sizes {shorter}' * bool(shorter)}", state, inputs, weights)
        generator, draw.expected = torch.get_rng_state(), Trainer(case).run(draw)
        is_usable = all(map(_is_comparable, draw.expected.values()))
    except Exception:
        return None
    if not is_usable or not weights or not torch.equal(generator, torch.get_rng_state()):
        return None
    draw.noise = _noise(case, draw)
    return draw


def _draws(case, shapes, with_edges):
    """With several shapes, all the sizes that have one value are cut shorter from draw to draw."""
    sizes = sorted({size for x in case.inputs.values() for size in x.shape if size > 2})
    for size in random.sample(sizes, len(sizes)) if shapes > 1 else [None]:
        cuts = [{}, *({size: size - cut} for cut in range(1, shapes))]
        draws = [_make_draw(case, shorter, None) for shorter in cuts]
        if all(draws):
            at_edges = (_make_draw(case, cuts[-1], edges) for edges in EDGES if with_edges and case.steps == 1)
            return draws + [draw for draw in at_edges if draw]
    return []


def _tolerance(case, draw, level):
    if level != "O0":
        return 0.1
    if getattr(case.optimizer, "func", None) is torch.optim.Muon:
        # Its products are in bf16, where a sum in another order may round the other way.
        return 0.02
    if case.steps > 1:
        # An optimizer may move a weight by only a thousandth.
        return 1e-5
    # Where the model asks for 16 bits, ampc may keep 32.
    return 0.02 if any(x.dtype in (torch.float16, torch.bfloat16) for x in draw.expected.values()) else 1e-3


def _judge(case, draws, settings):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", ampc.FallbackWarning)
        try:
            trainer = Trainer(case, settings.level, settings.device)
            for draw in draws:
                if difference := _difference(trainer.run(draw), draw, _tolerance(case, draw, settings.level)):
                    return "WRONG", f"{draw.label}, {difference}"
        except ampc.Error as error:
            return "refused", str(error).split(": ", 1)[-1]
        except Exception as error:
            return "EXCEPTION", f"{type(error).__name__}: {error}"
    fallbacks = [str(each.message) for each in caught if each.category is ampc.FallbackWarning]
    return ("in pieces", fallbacks[0].split(": ", 1)[-1]) if fallbacks else ("whole", "")


def check(suite, name, settings):
    """An entry's worst status, and the details of each sample that did not compile whole and agree."""
    entries, cases_of = SUITES[suite]
    random.seed(settings.seed)
    torch.manual_seed(settings.seed)
    # The database hides the draws of random ops behind this wrapper. Without it they show in the generator's state.
    unseeded = mock.patch.object(common_methods_invocations, "wrapper_set_seed", lambda op, *a, **k: op(*a, **k))
    with unseeded, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        cases = sorted(enumerate(cases_of(entries[name])), key=lambda _: random.random())
        with_edges = settings.level == "O0" and name not in OPEN_AT_EDGES
        usable = ((at, case, draws) for at, case in cases if (draws := _draws(case, settings.shapes, with_edges)))
        judged = [
            (*_judge(case, draws, settings), f"#{at} {case.label}")
            for at, case, draws in itertools.islice(usable, settings.samples)
        ]
    judged.sort(key=lambda each: STATUSES.index(each[0]))
    details = [" ".join(f"{label}: {why}".split())[:400] for status, why, label in judged if status != "whole"]
    return judged[0][0] if judged else "skipped", details


def _work(pipe, suite, names, settings):
    for name in names:
        pipe.send(check(suite, name, settings))


def _check_in_workers(suite, names, settings):
    """An entry that kills or hangs its process is a crash, and a new process takes the rest."""
    names = list(names)
    while names:
        receiver, sender = multiprocessing.Pipe(duplex=False)
        worker = multiprocessing.get_context("fork").Process(target=_work, args=(sender, suite, names, settings))
        worker.start()
        sender.close()
        with contextlib.suppress(EOFError):
            while names and receiver.poll(SECONDS_FOR_AN_ENTRY):
                outcome = receiver.recv()
                yield names.pop(0), *outcome
        worker.kill()
        worker.join()
        if names:
            yield names.pop(0), "CRASH", ["the process died or hung"]


def main():
    parser = argparse.ArgumentParser("tools/dev conformance", description=__doc__)
    parser.add_argument("names", nargs="*", default=["*"], help="globs of entries, such as 'nn.functional.*'")
    parser.add_argument("--suite", choices=SUITES, action="append", help="may be repeated (default: all)")
    parser.add_argument("--samples", type=int, help="the most for each entry (default: all)")
    parser.add_argument("--seed", type=int, default=0, help="chooses the samples and their inputs")
    parser.add_argument("--level", default="O0", choices=("O0", "O1", "O2"), help="bfloat16 runs without the edges")
    parser.add_argument("--shapes", type=int, default=1, choices=(1, 2, 3), help="from the second, sizes are symbols")
    options = parser.parse_intermixed_args()
    settings, totals = Settings(options.samples, options.seed, options.level, options.shapes), {}
    for suite in options.suite or SUITES:
        names = [name for name in SUITES[suite][0] if any(fnmatch.fnmatchcase(name, glob) for glob in options.names)]
        for name, status, details in _check_in_workers(suite, names, settings):
            print(suite, name, status, " | ".join(details[:3]), sep="\t", flush=True)
            totals.setdefault(suite, Counter())[status] += 1
    if not totals:
        parser.error(f"no entry matches {' '.join(options.names)}")
    for suite, counts in totals.items():
        print(f"{suite}: " + ", ".join(f"{counts[status]} {status}" for status in STATUSES))
    return int(any(counts[status] for counts in totals.values() for status in FAILURES))


if __name__ == "__main__":
    raise SystemExit(main())
