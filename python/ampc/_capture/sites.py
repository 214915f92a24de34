"""Finds where in the user's model an op comes from."""

import contextlib
import fnmatch
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextvars import ContextVar
from types import CodeType

import torch
from torch import nn

from ampc._errors import Error, error_at_user_line, frames, own_line, user_line
from ampc._ir.graph import Site

_GIVEN_MODULE = ContextVar("module", default="")


@contextlib.contextmanager
def within_module(path: str) -> Iterator[None]:
    """Names the module of the ops in a graph of Dynamo's, which runs none."""
    token = _GIVEN_MODULE.set(path)
    try:
        yield
    finally:
        _GIVEN_MODULE.reset(token)


def pinned_modules(model: nn.Module, globs: Iterable[str]) -> set[int]:
    """The identities of the modules that the globs name, and of all modules within those."""
    pinned: set[int] = set()
    named = dict(model.named_modules(remove_duplicate=False))
    for glob in globs:
        matches = [module for name, module in named.items() if fnmatch.fnmatchcase(name, glob)]
        if not matches:
            examples = ", ".join(repr(name) for name in list(named)[1:6])
            raise error_at_user_line(f"precision: {glob!r} matches no module. The model's names begin: {examples}")
        pinned.update(id(inner) for module in matches for inner in module.modules())
    return pinned


def _running_modules(root: CodeType | None = None) -> Iterator[nn.Module]:
    """Innermost first, up to the frame of `root`. The stack, unlike a hook, also sees methods other than forward."""
    for frame in frames():
        if frame.f_code is root:
            return
        # Unlike isinstance, this reads no attribute of the object, which may be half made.
        if frame.f_code.co_varnames[:1] == ("self",) and issubclass(type(frame.f_locals.get("self")), nn.Module):
            yield frame.f_locals["self"]


class Sites:
    def __init__(self, model: nn.Module, pinned_globs: Iterable[str], device_type: str, root: CodeType) -> None:
        """`root` is the code that calls the loss function."""
        self._paths = {id(module): name for name, module in model.named_modules()}
        self._pinned = pinned_modules(model, pinned_globs)
        self._device_type = device_type
        self._root = root
        self._outside: dict[int, nn.Module] = {}
        # The lines of the user's own that led to each line of an installed package.
        self.origins: dict[str, set[str]] = defaultdict(set)

    def outside_modules(self) -> list[nn.Module]:
        """The modules that have run, or are within one that has, and are not part of the model."""
        built = [module for module in self._outside.values() if hasattr(module, "_modules")]
        found = {id(inner): inner for module in built for inner in module.modules()}
        return [module for identity, module in found.items() if identity not in self._paths]

    def current(self) -> Site:
        running = {id(module): module for module in _running_modules(self._root)}
        self._outside.update((identity, module) for identity, module in running.items() if identity not in self._paths)
        module = next((identity for identity in running if identity in self._paths), None)
        place, own = user_line(), own_line()
        if own != place:
            self.origins[f"{place[0]}:{place[1]}"].add(f"{own[0]}:{own[1]}")
        pinned = module in self._pinned or not torch.is_autocast_enabled(self._device_type)
        path = _GIVEN_MODULE.get() if module is None else self._paths[module]
        return Site(path, *place, pinned, torch.is_grad_enabled())


def refuse_custom_function() -> None:
    """The forward of an autograd.Function runs with gradients off, and must not be taken for a no_grad region."""
    apply = vars(torch.autograd.Function)["apply"].__func__.__code__
    for frame in frames():
        if frame.f_code is apply:
            raise error_at_user_line(
                f"ampc does not support the custom autograd function {frame.f_locals['cls'].__name__}, "
                "because the compiler derives the backward pass itself"
            )


def data_dependence_error(shape: bool) -> Error:
    if shape:
        return error_at_user_line(
            "a data-dependent shape: the size of this result depends on the values in a tensor, as with a boolean "
            "index, nonzero or unique. Keep the size fixed, with torch.where or by multiplying with the mask"
        )
    return error_at_user_line(
        "a data-dependent branch or number: Python reads the value of a tensor here (if, while, item, float, tolist), "
        "but a step is captured once and then run for every batch. Use torch.where, or return the tensor as an extra"
    )
