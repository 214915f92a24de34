"""Records the call of a custom autograd Function, for a step that is one program.

Its `forward` is recorded as any code under `no_grad` is. One more call, `attach`, gives the outputs their gradient,
and `backward.py` records the rest. If PyTorch has to run the tape after all, `attach` is a true Function with the
user's `backward`.

Code may hold `apply` from before a recording, so PyTorch's own runs too. It is told that no output is differentiable.
"""

import functools
import inspect
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from types import FrameType
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx

from ampc import _torch_private
from ampc._capture import derivatives
from ampc._capture.calls import autocast_flag
from ampc._capture.sites import is_autocast_narrow
from ampc._lazy import watcher
from ampc._lazy.effects import FRESH, TRACED_FORMS, Effect, Outline
from ampc._lazy.meta import meta_of
from ampc._lazy.placeholder import Placeholder, exchange, held_value

if TYPE_CHECKING:
    from ampc._lazy.recorder import Recorder


class Context(FunctionCtx):
    """The `ctx` of a recorded call."""

    to_save: tuple[Any, ...] = ()
    dirty_tensors: tuple[Tensor, ...] = ()
    non_differentiable: tuple[Tensor, ...] = ()
    materialize_grads = True
    output_grad_dtypes = None

    def __init__(self, needs_input_grad: tuple[bool, ...]) -> None:
        self.needs_input_grad = needs_input_grad

    @property
    def saved_tensors(self) -> tuple[Any, ...]:
        return self.to_save

    saved_variables = saved_tensors


class _Saved(NamedTuple):
    """Stands for a tensor of the context, by its place among the call's outputs and its other saved tensors."""

    place: int


def _map_saved(change: Callable[[Any], Any], value: Any) -> Any:
    """A list or a dict stays the same object, since other code may share it."""
    if isinstance(value, Tensor | _Saved):
        return change(value)
    return tuple(_map_saved(change, item) for item in value) if type(value) is tuple else value


def attach(*_: Any) -> None:
    """Stands for `CustomCall.__call__` in the tree, whose nodes serve many calls."""


TRACED_FORMS[attach] = derivatives.attach


def name_of(function: type) -> str:
    return f"the custom autograd function {function.__name__}"


def code_of(function: Any) -> object:
    """It stays the same where the class is defined anew in each call."""
    return getattr(inspect.unwrap(type.__getattribute__(function, "forward")), "__code__", function)


@dataclass(frozen=True)
class CustomCall:
    function: Any
    # Those of the context, which hold no tensor directly.
    attributes: dict[str, Any]
    is_autocast_on: bool

    def context(self, outputs: Sequence[Any], saved: Sequence[Tensor]) -> Context:
        tensors, context = [*outputs, *saved], Context(())
        vars(context).update({k: _map_saved(lambda x: tensors[x.place], v) for k, v in self.attributes.items()})
        return context

    def __call__(
        self, _: str, inputs: Sequence[Any], outputs: Sequence[Any], tracked: Sequence[bool], saved: Sequence[Tensor]
    ) -> tuple[Tensor, ...]:
        """Gives the tracked outputs, with a node of autograd's graph."""
        if not torch.is_grad_enabled():
            return tuple(x.clone() for x, has in zip(outputs, tracked, strict=True) if has)
        # A class lives until the garbage collector runs, and must not keep the tensors that long.
        operands = [(outputs, saved)]

        def forward(ctx: Any, *_: Any) -> tuple[Any, ...]:
            outputs, saved = operands.pop()
            results = [x if x is None else x.clone() for x in outputs]
            _torch_private.autograd.fill_context(ctx, vars(self.context(results, saved)))
            ctx.mark_non_differentiable(
                *(x for x, has in zip(results, tracked, strict=True) if x is not None and not has)
            )
            return tuple(results)

        members = {name: staticmethod(getattr(self.function, name)) for name in ("backward", "vjp")}
        members |= {"forward": staticmethod(forward), "boxed_grads_call": is_boxed(self.function)}  # type: ignore[dict-item]
        kind: Any = type(self.function.__name__, (torch.autograd.Function,), members)
        return tuple(x for x, has in zip(kind.apply(*inputs), tracked, strict=True) if has)


def is_boxed(function: type) -> bool:
    """Whether its `backward` takes the gradients as one list."""
    return getattr(function, "boxed_grads_call", False)


def _is_among(tensor: Any, others: Sequence[Any]) -> bool:
    return any(tensor is other for other in others)


class CustomCalls:
    """Those of one recorder."""

    def __init__(self, recorder: "Recorder") -> None:
        self._recorder: Recorder = weakref.proxy(recorder)
        # The Function whose `apply` is about to call `forward`, and whether gradients were on.
        self._applied: tuple[type, bool] | None = None
        # The Function whose `forward` is being recorded.
        self.running: type | None = None
        # Whether PyTorch runs the rest of that `forward`.
        self.needs_real_tensors = False
        # The outputs that `apply` has yet to be told of.
        self._outputs: list[Tensor] = []
        # What `apply` is handed in place of each tracked output, or detaches, with that output.
        self.detached: list[tuple[Tensor, Tensor]] = []

    def accepts(self, function: type) -> bool:
        is_pytorchs = type.__getattribute__(function, "__module__").startswith("torch.")
        if is_pytorchs or not self._recorder.records_autograd or _torch_private.autograd.is_observed():
            return False
        return watcher.can_watch() or code_of(function) in self._recorder.tree.watched

    def look_up(self, function: type, name: str, found: Any) -> Any:
        """Gives the attribute that `apply` is to use."""
        if name == "forward":
            return functools.wraps(found)(functools.partial(self._forward, function, found))
        if not self._outputs:
            self.restore_outputs()
        if name == _torch_private.hooks.CONTEXT_CLASS:
            self._applied = function, torch.is_grad_enabled()
        elif _torch_private.hooks.sets_up_context(function):
            return lambda ctx, *rest: found(ctx, *rest) if type(ctx) is Context else self._hide_outputs(ctx)
        return found

    def _hide_outputs(self, ctx: Any) -> None:
        ctx.mark_non_differentiable(*self._outputs)
        self._outputs = []

    def restore_outputs(self) -> None:
        """After `apply` has returned, and before anything else happens."""
        pairs, self.detached = self.detached, []
        with _torch_private.autograd.without_function_modes():
            for returned, output in pairs:
                if returned is output:
                    output.requires_grad = True
                else:
                    _torch_private.tensors.swap_contents(returned, output)

    def leave_to_pytorch(self) -> None:
        """Before code that may read or write any tensor's memory."""
        if self.running and not self.needs_real_tensors:
            with self._recorder.opaque(f"{name_of(self.running)} needs the memory of a tensor"):
                self.needs_real_tensors = True
            torch.set_autocast_enabled(self._recorder.catalog.device.type, False)

    def _judge(self, called: Any) -> None:
        if type(called) is not FrameType and watcher.may_take_memory(called):
            self.leave_to_pytorch()

    def _run(self, function: Any, forward: Any, context: Context, args: Sequence[Any]) -> Any:
        kind, outer = self._recorder.catalog.device.type, self.running
        self.running = function
        try:
            with autocast_flag(kind, torch.is_autocast_enabled(kind)), watcher.watching(self._recorder, self._judge):
                if not _torch_private.hooks.sets_up_context(function):
                    return forward(context, *args)
                result = forward(*args)
                function.setup_context(context, tuple(args), result)
                return result
        finally:
            self.running, self.needs_real_tensors = outer, self.needs_real_tensors and outer is not None

    def _forward(self, function: Any, forward: Any, /, *args: Any, **options: Any) -> Any:
        applied, self._applied = self._applied, None
        if applied is None or applied[0] is not function:
            return forward(*args, **options)
        ctx, given = (None, args) if _torch_private.hooks.sets_up_context(function) else (args[0], args[1:])
        needs = tuple(isinstance(x, Tensor) and x.requires_grad for x in given)
        # `apply` holds its arguments in C++, so only their aliases could become real in place.
        with torch.set_grad_enabled(applied[1]):
            aliases = {id(x): held_value(x)[...] for x in given if type(x) is Placeholder}
        inputs, context, tape = [aliases.get(id(x), x) for x in given], Context(needs), self._recorder.tape
        result = self._run(function, functools.partial(forward, **options), context, inputs)
        outputs = list(result) if isinstance(result, tuple) else [result]
        tracked = [
            applied[1] and any(needs) and isinstance(x, Tensor) and (x.is_floating_point() or x.is_complex())
            and not _is_among(x, context.non_differentiable)
            for x in outputs
        ]  # fmt: skip
        with torch.enable_grad():
            results = self._attach(function, context, inputs, outputs, tracked, self._recorder.tape is not tape)
            outputs = [
                self._with_history(x, next(results), context, [*inputs, *outputs[:at]]) if tracked[at] else x
                for at, x in enumerate(outputs)
            ]
        return self._hand_back(ctx, result, outputs, tracked, given)

    def _attach(
        self, function: Any, context: Context, inputs: list[Any], outputs: list[Any], tracked: list[bool], is_cut: bool
    ) -> Iterator[Tensor]:
        if not any(tracked):
            return iter(())
        recorder, saved = self._recorder, list[Tensor]()

        def place_of(tensor: Tensor) -> _Saved:
            if not _is_among(tensor, inputs) or _is_among(tensor, context.dirty_tensors):
                for place, output in enumerate(outputs):
                    if output is tensor:
                        return _Saved(place)
            saved.append(tensor)
            return _Saved(len(outputs) + len(saved) - 1)

        marks = "dirty_tensors", "non_differentiable", "saved_for_forward"
        attributes = {name: _map_saved(place_of, x) for name, x in vars(context).items() if name not in marks}
        device = recorder.catalog.device
        call = CustomCall(function, attributes, is_autocast_narrow(device.type))
        tensors = [tuple(x if isinstance(x, Tensor) else None for x in part) for part in (inputs, outputs)]
        args = str(len(recorder.tape.customs)), *tensors, tuple(tracked), tuple(saved)
        results = [x for x, has in zip(outputs, tracked, strict=True) if has]
        with recorder.suspended():
            if not is_cut and all(map(recorder.can_differentiate, results)):
                metas = tuple(meta_of(x).with_gradient() for x in results)
                tape, effect = recorder.tape, Effect(Outline(tuple, (FRESH,) * len(metas)), metas)
                if found := recorder.record(attach, args, {}, effect):
                    tape.customs[len(tape.nodes) - 1], tape.has_autograd_call = call, True
                    return iter(list[Tensor](found))
            recorder.tree.autograd.leave_to_pytorch()
            with recorder.opaque(name_of(function)):
                return iter(call(*_map_saved(held_value, args)))

    def _with_history(self, output: Tensor, result: Tensor, context: Context, others: list[Any]) -> Tensor:
        """The tensor that `forward` has made keeps its identity, as in PyTorch."""
        if _is_among(output, context.dirty_tensors):
            return output.copy_(result)[...]
        with self._recorder.suspended():
            if type(output) is not Placeholder or type(result) is not Placeholder or _is_among(output, others):
                return result
            if not _torch_private.tensors.is_sole_owner(output):
                return result
            self._recorder.tape.live()  # Neither may go back to its node as a spare.
            exchange(output, result)
        return output

    def _hand_back(self, ctx: Any, result: Any, outputs: list[Any], tracked: list[bool], given: Sequence[Any]) -> Any:
        def harmless(x: Any, is_tracked: bool) -> Any:
            if not isinstance(x, Tensor) or (is_tracked and type(x) is Placeholder):
                return x
            if not is_tracked:
                return x.detach() if x.requires_grad or _is_among(x, given) else x
            with self._recorder.suspended():
                return x.detach()

        returned = list(map(harmless, outputs, tracked))
        self._outputs = [x for x in returned if isinstance(x, Tensor)]
        if ctx is not None:
            self._hide_outputs(ctx)
        self.detached += [(x, output) for x, output, has in zip(returned, outputs, tracked, strict=True) if has]
        if not isinstance(result, tuple):
            return returned[0]
        return type(result)(*returned) if hasattr(result, "_fields") else tuple(returned)
