"""Calling the backbone's modules, and telling whether their weights may be used in place of a call."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

_STOCK_PACKAGES = "transformers.models.", "transformers.activations", "transformers.pytorch_utils", "torch.nn.modules."


def is_stock(module: nn.Module) -> bool:
    """Whether computing a module's function ourselves would bypass nothing: no adapter, hook or offloading."""
    return (
        type(module).__module__.startswith(_STOCK_PACKAGES)
        and not (module._forward_hooks or module._forward_pre_hooks)
        and not (module._backward_hooks or module._backward_pre_hooks)
        and "forward" not in module.__dict__
    )


def plain_weights(module: nn.Module) -> tuple[Tensor, Tensor | None] | None:
    """The weight, as [out, in], and bias of an ordinary projection. None if it is wrapped, hooked or quantised."""
    kind = type(module)
    if (kind is not nn.Linear and kind is not Conv1D) or not is_stock(module):
        return None
    weight = module._parameters.get("weight")
    if type(weight) is not nn.Parameter:
        return None
    return weight.t() if kind is Conv1D else weight, module._parameters.get("bias")


def call(module: nn.Module, x: Tensor) -> Tensor:
    """Run a module on flat tokens. Hooks see the usual batch axis, and a device map may have put it anywhere."""
    return module(x[None])[0].to(x.device)


def project(module: nn.Module, x: Tensor) -> Tensor:
    """`module(x)` for x of [rows, in]."""
    weights = plain_weights(module)
    return call(module, x) if weights is None else F.linear(x, *weights)


def look_up(embedding: Any, ids: Any, dtype: torch.dtype | None) -> Tensor:
    """An embedding's vectors. In a wider `dtype`, Gemma's scale is applied without rounding."""
    if dtype is not None and hasattr(embedding, "scalar_embed_scale") and is_stock(embedding):
        return F.embedding(ids, embedding.weight).to(dtype) * embedding.scalar_embed_scale
    return embedding(ids).to(ids.device, dtype)
