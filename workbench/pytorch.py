"""Living beside PyTorch. It is never imported here: it matters only once the user has done so."""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast

F = TypeVar("F", bound=Callable[..., Any])

#: Loaded by the first `torch.compile`, and not by `import torch`.
TRACER = "torch._dynamo"


def untraced(function: F) -> F:
    """Have `torch.compile` end its graph at a call of `function`, and make it on real tensors.

    It would otherwise trace our compiler, and hand it tensors that have no memory.
    """
    disabled = None

    @wraps(function)
    def call(*arguments: Any, **named: Any) -> Any:
        nonlocal disabled
        if TRACER not in sys.modules:
            return function(*arguments, **named)
        if disabled is None:
            disabled = sys.modules["torch"].compiler.disable(function)
        return disabled(*arguments, **named)

    return cast(F, call)


def is_tensor(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def without_gradient(tensor: Any) -> Any:
    """The same memory. While gradients are recorded, a kernel would silently cut them off."""
    if not tensor.requires_grad:
        return tensor
    if sys.modules["torch"].is_grad_enabled():
        raise ValueError(
            "it records gradients, which a kernel does not give. "
            "Call under torch.no_grad(), or pass tensor.detach()"
        )
    return tensor.detach()


def bf16_as_bits(tensor: Any) -> Any:
    """The same memory as integers, or None if the tensor has another type."""
    torch = sys.modules["torch"]
    return tensor.view(torch.int16) if tensor.dtype == torch.bfloat16 else None


def note_write(value: Any) -> None:
    """Tell autograd of a write to a tensor, so that it refuses a backward pass that it spoils."""
    if is_tensor(value) and not value.is_inference():
        sys.modules["torch"].autograd.graph.increment_version(value)
