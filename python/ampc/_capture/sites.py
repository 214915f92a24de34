"""Finds where in the user's model an op comes from."""

import contextlib
import fnmatch
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from types import CodeType

import torch
from torch import nn

from ampc._capture.ir.graph import Site
from ampc._errors import Error, error_at_user_line, frames, own_line, user_line

_GIVEN_MODULE = ContextVar("module", default="")
_GIVEN_SITE = ContextVar[Site | None]("site", default=None)
DATA_DEPENDENT_SHAPE = (
    "a data-dependent shape: the size of this result depends on the values in a tensor, as with a boolean index, "
    "nonzero or unique. torch.where or a product with the mask would keep it fixed"
)
DATA_DEPENDENT_NUMBER = (
    "a data-dependent branch or number: Python reads the value of a tensor here, as with if, item or tolist. "
    "torch.where, or returning the tensor as an extra, would not need it"
)


@contextlib.contextmanager
def within_module(path: str) -> Iterator[None]:
    """Names the module of the ops in a graph of Dynamo's, which runs none."""
    token = _GIVEN_MODULE.set(path)
    try:
        yield
    finally:
        _GIVEN_MODULE.reset(token)


@contextlib.contextmanager
def given_site(site: Site) -> Iterator[None]:
    """Places the ops of a call that was recorded earlier, and whose frames are gone."""
    token = _GIVEN_SITE.set(site)
    try:
        yield
    finally:
        _GIVEN_SITE.reset(token)


def is_autocast_narrow(device_type: str) -> bool:
    """False in a region that pins its ops to f32: one that turns autocast off, or asks it for float32."""
    return torch.is_autocast_enabled(device_type) and torch.get_autocast_dtype(device_type) != torch.float32


def module_types(model: nn.Module, precision: Mapping[str, torch.dtype]) -> dict[int, torch.dtype]:
    """By their identities, those of the modules that the globs name, and of all within. The last glob holds."""
    types: dict[int, torch.dtype] = {}
    named = dict(model.named_modules(remove_duplicate=False))
    for glob, dtype in precision.items():
        matches = [module for name, module in named.items() if fnmatch.fnmatchcase(name, glob)]
        if not matches:
            examples = ", ".join(repr(name) for name in list(named)[1:6])
            raise error_at_user_line(f"precision: {glob!r} matches no module. The model's names begin: {examples}")
        types |= {id(inner): dtype for module in matches for inner in module.modules()}
    return types


def _running_modules(root: CodeType | None = None) -> Iterator[nn.Module]:
    """Innermost first, up to the frame of `root`. The stack, unlike a hook, also sees methods other than forward."""
    for frame in frames():
        if frame.f_code is root:
            return
        # Unlike isinstance, this reads no attribute of the object, which may be half made.
        if frame.f_code.co_varnames[:1] == ("self",) and issubclass(type(frame.f_locals.get("self")), nn.Module):
            yield frame.f_locals["self"]


class Sites:
    def __init__(
        self, model: nn.Module, precision: Mapping[str, torch.dtype], device_type: str, root: CodeType
    ) -> None:
        """`root` is the code that calls the loss function."""
        self._paths = {id(module): name for name, module in model.named_modules()}
        self._types = module_types(model, precision)
        self._device_type = device_type
        self._root = root
        # The lines of the user's own that led to each line of an installed package.
        self.origins: dict[str, set[str]] = defaultdict(set)

    def current(self) -> Site:
        if given := _GIVEN_SITE.get():
            return given
        module = next((id(module) for module in _running_modules(self._root) if id(module) in self._paths), None)
        place, own = user_line(), own_line()
        if own != place:
            self.origins[f"{place[0]}:{place[1]}"].add(f"{own[0]}:{own[1]}")
        dtype = None if module is None else self._types.get(module)
        pinned = dtype == torch.float32 or not is_autocast_narrow(self._device_type)
        path = _GIVEN_MODULE.get() if module is None else self._paths[module]
        fp8 = None if dtype in (None, torch.float32) else dtype == torch.float8_e4m3fn
        return Site(path, *place, pinned, torch.is_grad_enabled(), fp8=fp8)


def data_dependence_error(shape: bool) -> Error:
    return error_at_user_line(DATA_DEPENDENT_SHAPE if shape else DATA_DEPENDENT_NUMBER)
