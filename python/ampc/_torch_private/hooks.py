"""Entry points that no function mode sees. A `Hook` is an object and the name of one of its attributes."""

import contextlib
from collections.abc import Callable
from importlib import import_module
from typing import Any

import torch
import torch.utils.checkpoint
from torch import nn

Hook = tuple[Any, str]
# `Function.apply` looks up `setup_context` before it reads its arguments, and then `forward`.
FUNCTION_LOOKUP: Hook = type(torch.autograd.Function), "__getattribute__"
# It looks this up once, before it turns gradients off.
CONTEXT_CLASS = "_backward_cls"
SCRIPT_CALLS: list[Hook] = [(torch._C.ScriptFunction, "__call__"), (torch._C.ScriptMethod, "__call__")]
VARIABLE_CALL: Hook = type(torch.autograd.Variable), "__call__"
PARAMETER_CREATION: Hook = nn.Parameter, "__new__"
CPU_GENERATOR: Hook = torch.random, "default_generator"
CUDA_GENERATOR_ACCESSES: list[Hook] = [(torch.cuda.random, "_lazy_call"), (torch.cuda.random, "_lazy_init")]
CHECKPOINT_START: Hook = torch.utils.checkpoint._CheckpointFrame, "__init__"
# The context within which a checkpoint drops what autograd saves.
CHECKPOINT_CONTEXT: Hook = torch.utils.checkpoint, "_checkpoint_hook"


# Replaces the calls within a graph of TorchScript's by their bodies.
inline_calls: Callable[[Any], None] = torch._C._jit_pass_inline


def script_op_of(node: Any) -> tuple[Callable[..., Any] | None, list[Any]]:
    """The op that a node of such a graph calls, if Python can call it, and its declared arguments."""
    if node.schema() == "(no schema)" or "..." in node.schema():
        return None, []
    schema = torch._C.parse_schema(node.schema())
    packet = getattr(getattr(torch.ops, schema.name.partition("::")[0]), schema.name.partition("::")[2], None)
    return getattr(packet, schema.overload_name or "default", None), schema.arguments


def is_exported_to_torchscript(method: object) -> bool:
    return bool(torch._jit_internal.get_torchscript_modifier(method) == torch._jit_internal.FunctionModifiers.EXPORT)


def is_checkpoint_plumbing(function: type) -> bool:
    """PyTorch 2.11 saves a checkpoint's inputs with a custom Function, whose `apply` also looks at the base class."""
    return type.__getattribute__(function, "__name__") in ("_NoopSaveInputs", "_SingleLevelFunction")


def sets_up_context(function: type) -> bool:
    """Whether a custom Function has a `setup_context`, and so a `forward` that takes no context."""
    own, default = (type.__getattribute__(kind, "setup_context") for kind in (function, torch.autograd.Function))
    return own is not default


def transform_contexts() -> list[Hook]:
    """Those within which `torch.func` runs a function."""
    vmap, transforms = (import_module(f"torch._functorch.{name}") for name in ("vmap", "eager_transforms"))
    return [
        (vmap, "vmap_increment_nesting"),
        (transforms, "grad_increment_nesting"),
        (transforms, "jvp_increment_nesting"),
    ]


def exporters() -> list[Hook]:
    """Those through which `torch.jit.trace`, `torch.fx`, `torch.export` and ONNX's exporters run a model."""
    native = "_create_graph_by_tracing", "_create_function_from_trace", "_create_function_from_trace_with_dict"
    return [
        *((torch._C, name) for name in native),
        (torch._C.ScriptModule, "_create_method_from_trace"),
        (torch._C.ScriptModule, "_create_method_from_trace_with_dict"),
        (torch.jit._trace, "_check_trace"),
        (torch.fx.Tracer, "trace"),
        (torch.export, "export"),
    ]


def higher_order_context() -> Hook:
    """The one within which `torch.cond`, `flex_attention` and their like call `torch.compile`."""
    return import_module("torch._higher_order_ops.utils"), "_set_compilation_env"


def without_mode(mode: torch.overrides.TorchFunctionMode) -> contextlib.AbstractContextManager[object]:
    """Takes it off the stack if it is the innermost."""
    is_innermost = torch.overrides._get_current_function_mode() is mode
    return torch.overrides._pop_mode_temporarily() if is_innermost else contextlib.nullcontext()


def eager_stance() -> tuple[Hook, object]:
    """The setting under which `torch.compile` leaves functions as they are, and its value."""
    from torch._dynamo import eval_frame

    return (eval_frame, "_stance"), eval_frame.DynamoStance("force_eager")
