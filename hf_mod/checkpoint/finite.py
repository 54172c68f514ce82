"""A weight that is NaN or infinite gives nonsense without an error, so it is looked for."""

import torch
from torch import Tensor

from hf_mod.checkpoint.devices import dtype_name
from hf_mod.model.errors import MoDError


@torch.no_grad()
def check_finite(owner: object, name: str, tensor: Tensor) -> None:
    """A threshold may be infinite: its unit then always runs, or never."""
    if tensor.is_meta or not tensor.is_floating_point() or not tensor.numel():
        return
    extremes = torch.stack(tensor.aminmax())  # unlike `isfinite`, it makes no tensor of the same size
    if extremes.isnan().any() or (extremes.isinf().any() and not name.endswith(".thresholds")):
        raise MoDError(
            f"The weights of {owner} are not finite: in {dtype_name(tensor.dtype)}, {name} holds NaN or inf."
        )
