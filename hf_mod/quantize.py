"""Int8 weights for inference, on PyTorch's own int8 kernel. Routers, bypasses and norms stay as they are."""

import copy
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

from .errors import MoDError
from .modeling_mod import MoDForCausalLM
from .products import linear, plain_weights

__all__ = ["quantized"]

KERNEL_ROWS = 16  # with more tokens than this, it is faster to unpack the weights for a float product
UNPACKED_AT_ONCE = 1 << 22  # weights


class _Int8Linear(nn.Module):
    """`weight[i] = centre + scales[i] * codes[i]`. The kernel takes and gives bfloat16, so every path rounds alike.

    Only the head has a `centre`. What its rows have in common shifts all logits, and would use up their precision.
    """

    def __init__(self, weight: Tensor, bias: Tensor | None, centred: bool) -> None:
        super().__init__()
        weight = weight.detach().float()
        self.centre: Any = nn.Buffer(weight.mean(0)) if centred else None
        weight = weight if self.centre is None else weight - self.centre
        self.scales = nn.Buffer((weight.abs().amax(1) / 127).clamp(min=1e-20).bfloat16())
        self.codes = nn.Buffer((weight / self.scales[:, None]).round_().clamp_(-127, 127).to(torch.int8).contiguous())
        self.bias = None if bias is None else nn.Buffer(bias.detach())

    def forward(self, x: Tensor) -> Tensor:
        flat = x.flatten(0, -2)
        y = self._product(flat.bfloat16().contiguous(), self.codes, self.scales, x.dtype).to(x.dtype)
        if self.centre is not None:
            y += flat.float() @ self.centre[:, None]
        return (y if self.bias is None else y + self.bias).unflatten(0, x.shape[:-1])

    @staticmethod
    def _product(x: Tensor, codes: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
        if x.is_cpu and 0 < len(x) <= KERNEL_ROWS and x.shape[1] % 16 == 0 and not x.requires_grad:
            return torch._weight_int8pack_mm(x, codes, scales)
        dtype = dtype if dtype == torch.bfloat16 else torch.float32  # sums of codes overflow float16
        x, size = x.to(dtype), max(1, UNPACKED_AT_ONCE // x.shape[1])
        parts = [linear(x, part.to(dtype), None) for part in codes.split(size)]
        return (parts[0] if len(parts) == 1 else torch.cat(parts, 1)).mul_(scales.to(dtype)).bfloat16()

    def bind_vectors(self, x: Tensor, y: Tensor, outputs: slice) -> Callable[[], Any]:
        """For the lean step: a function that sets `y` to `self(x)[outputs]`."""
        row, out, rounded = x[None], y[None], x.new_empty(1, len(x), dtype=torch.bfloat16)
        codes, scales, bias = self.codes[outputs], self.scales[outputs], self.bias
        if len(x) % 16:
            return lambda: out.copy_(self(row)[:, outputs])
        if bias is None:
            return lambda: out.copy_(torch._weight_int8pack_mm(rounded.copy_(row), codes, scales))
        offset = bias[outputs]
        return lambda: torch.add(torch._weight_int8pack_mm(rounded.copy_(row), codes, scales), offset, out=out)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """The scales and the centre follow a move, but not a cast."""
        kept = {name: tensor for name in ("scales", "centre") if (tensor := getattr(self, name)) is not None}
        super()._apply(fn, recurse)
        for name, tensor in kept.items():
            setattr(self, name, tensor.to(self.codes.device))
        return self

    def _save_to_state_dict(self, *args: Any, **kwargs: Any) -> None:
        raise MoDError("A quantised model cannot be saved. Save the original, and quantise it after loading.")


class _Int8Embedding(nn.Module):
    """An embedding that is tied to a quantised head."""

    def __init__(self, head: _Int8Linear, like: Tensor) -> None:
        super().__init__()
        self.head, self.like = head, nn.Buffer(like.new_empty(0))

    def forward(self, ids: Tensor) -> Tensor:
        head = self.head
        return (head.codes[ids].float() * head.scales[ids, None] + head.centre).to(self.like.dtype)


def check_method(method: str | None) -> None:
    if method not in (None, "int8"):
        raise MoDError(f'--quantize takes int8, not "{method}".')


def quantized(model: MoDForCausalLM, method: str = "int8") -> MoDForCausalLM:
    """A copy of the model, in `eval()`, with its matrices in int8. The model itself is left unchanged."""
    check_method(method)
    if not isinstance(model, MoDForCausalLM):
        raise MoDError(f"A {type(model).__name__} is not a routed model. Merge any adapter into it first.")
    layers = getattr(model.model.backbone, model.model.family.layers)
    projections = [m for m in (*layers.modules(), model.lm_head) if getattr(getattr(m, "weight", None), "ndim", 0) == 2]
    replacements: dict[int, Any] = {}
    for module in projections:
        if (weights := plain_weights(module)) is None:
            raise MoDError("Only plain layers can be quantised: not offloaded, hooked, adapted or quantised already.")
        replacements[id(module)] = _Int8Linear(*weights, centred=module is model.lm_head)
    if not projections:
        raise MoDError("This model is quantised already.")
    embedding = model.get_input_embeddings()
    if type(embedding) is nn.Embedding and embedding.weight is model.lm_head.weight:
        replacements[id(embedding)] = _Int8Embedding(replacements[id(model.lm_head)], embedding.weight)
    return copy.deepcopy(model, replacements).eval()
