"""Dynamo, and what its graphs call.

Dynamo and SymPy take seconds to import, so the functions that need them import them.
"""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from types import CodeType
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch._compile import _disable_dynamo

from ampc._switches import CountedSwitch
from ampc._torch_private.autograd import set_grad_enabled

# How Dynamo spells `x.data`. No function mode sees it.
get_data: Callable[[Tensor], Tensor] = torch._C._autograd._get_data_attr  # type: ignore[attr-defined]
log_api_usage: Callable[[str], None] = torch._C._log_api_usage_once
# With these a graph enters and leaves `autocast`, `no_grad` and `inference_mode`.
MODE_SWITCHES = frozenset(
    {
        torch.amp.autocast_mode._enter_autocast,
        torch.amp.autocast_mode._exit_autocast,
        set_grad_enabled,
        torch.autograd.grad_mode._enter_inference_mode,
        torch.autograd.grad_mode._exit_inference_mode,
    }
)
# The names of the calls that begin a `torch.func` transform, or forward-mode differentiation.
TRANSFORM_ENTRIES = frozenset(
    {"_vmap_increment_nesting", "_grad_increment_nesting", "_jvp_increment_nesting", "_enter_dual_level"}
)
CHECKPOINT_CALLS = frozenset({"tag_activation_checkpoint", "wrap_activation_checkpoint"})
ASSIGN_TO_DATA = "shallow_copy_data_"
CUSTOM_FUNCTION_CALL = "autograd_function_apply"


def is_module_state(placeholder: torch.fx.Node) -> bool:
    """Whether that input of Dynamo's graph is a parameter or a buffer."""
    return "_dynamo_static_input_type" in placeholder.meta.get("tensor_dict", ())


def is_numpy_call(target: object) -> bool:
    """Dynamo turns NumPy's arrays and numbers into tensors, and wraps each call on them."""
    from torch._dynamo import utils

    return isinstance(target, utils.numpy_to_tensor_wrapper | utils.numpy_method_wrapper | utils.numpy_operator_wrapper)


def evaluate_size(expression: Any, values: Mapping[Any, Any]) -> Any:
    """Evaluates a SymPy expression of PyTorch's, given its symbols' values, which may themselves be symbolic."""
    from torch.utils._sympy.interp import sympy_interp
    from torch.utils._sympy.reference import PythonReferenceAnalysis

    return sympy_interp(PythonReferenceAnalysis, dict(values), expression)


# Unlike `torch.compiler.disable`, this decorator does not import Dynamo.
hidden_from_dynamo: Callable[[Any], Any] = _disable_dynamo


# Gives a true value if Dynamo may compile a function that is called now.
is_dynamo_watching: Callable[[], object] = torch._C._dynamo.eval_frame.get_eval_frame_callback


def set_skipped(code: CodeType, is_skipped: bool) -> None:
    """Dynamo does not compile a function that is skipped, but still what that calls."""
    frames: Any = torch._C._dynamo.eval_frame
    action = frames._FrameAction.SKIP if is_skipped else frames._FrameAction.DEFAULT
    frames.set_code_exec_strategy(code, frames._FrameExecStrategy(action, frames._FrameAction.DEFAULT))


@dataclass(frozen=True)
class TracedFrame:
    code: CodeType
    # All of it, where DistributedDataParallel hands a back end its parts.
    graph: torch.fx.Graph
    is_fullgraph: bool


def traced_frame() -> TracedFrame | None:
    """The function whose graph a back end is being given. None unless Dynamo is the caller."""
    from torch._dynamo.symbolic_convert import tls

    tracer = getattr(tls, "current_tx", None)
    return None if tracer is None else TracedFrame(tracer.f_code, tracer.output.graph, tracer.one_graph)


def skip_frame(reason: str) -> NoReturn:
    """From a back end, this leaves the function to Python, as `set_skipped` does."""
    from torch._dynamo.exc import SkipFrame

    raise SkipFrame(reason)


def graph_breaks() -> Sequence[Any]:
    """Dynamo's log of why it ended each graph early, which grows as it compiles."""
    from torch._dynamo.utils import graph_break_reasons

    return graph_break_reasons


def tracing_lock() -> contextlib.AbstractContextManager[object]:
    """Dynamo's own, which is reentrant. Hold it while within a dispatch mode, such as that of fake tensors.

    Each mode saves and restores flags of the process, so two that overlap on two threads leave those set.
    """
    from torch._dynamo.convert_frame import compile_lock

    return compile_lock


@functools.cache
def _patcher() -> Callable[[], Callable[[], None]]:
    """This spares each compiled call the class that `config.patch` defines."""
    config: Any = torch._dynamo.config
    patcher: Callable[[], Callable[[], None]] = config._make_closure_patcher(allow_rnn=True, suppress_errors=True)
    return patcher


@contextlib.contextmanager
def _patch_dynamo() -> Iterator[None]:
    revert = _patcher()()
    try:
        yield
    finally:
        revert()


_DYNAMO_PATCHED_IN_ALL_THREADS = CountedSwitch(_patch_dynamo)


def lenient_dynamo() -> contextlib.AbstractContextManager[object]:
    """Dynamo traces recurrent modules, and leaves to Python a function that makes it crash.

    Its settings belong to a thread in PyTorch 2.16, and to the process in 2.11.
    """
    from torch._dynamo import config

    is_per_thread = isinstance(vars(config)["_config"]["allow_rnn"].user_override, contextvars.ContextVar)
    return _patch_dynamo() if is_per_thread else _DYNAMO_PATCHED_IN_ALL_THREADS


def activation_memory_budget() -> float:
    """The part of its usual activations that a compiled forward pass may save."""
    from torch._functorch import config

    return min(max(float(config.activation_memory_budget), 0), 1)


_CallContext = Callable[[Mapping[str, Any] | None], contextlib.AbstractContextManager[None]]


class _ContextOfOneBackend:
    """An attribute that only the wrappers of one back end have. With no `__set__`, it yields to an instance's own."""

    def __init__(self, backend: object, context: _CallContext) -> None:
        self._backend, self._context = backend, context

    def __get__(self, wrapper: object, _: type | None = None) -> Callable[[], object]:
        inner = getattr(wrapper, "_torchdynamo_orig_backend", None)
        if getattr(inner, "compiler_fn", inner) is not self._backend:
            raise AttributeError("backend_ctx_ctor")
        return functools.partial(self._context, getattr(inner, "kwargs", {}).get("options"))


def surround_compiled_calls(backend: object, context: _CallContext) -> None:
    """Makes Dynamo enter `context(options)` around each call of what is compiled with this back end.

    A back end's `backend_ctx_ctor` is meant for that, but `torch.compile`'s two wrappers hide it. They are made before
    the back end is first called, so the outer one's class has to supply it.
    """
    from torch._dynamo.repro.after_dynamo import WrapBackendDebug

    WrapBackendDebug.backend_ctx_ctor = _ContextOfOneBackend(backend, context)  # type: ignore[attr-defined]
