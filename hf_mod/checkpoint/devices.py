"""The device and the dtype that a model is loaded in."""

import torch

from hf_mod.model.errors import MoDError

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


def pick_device(device: str | torch.device | None) -> torch.device:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    try:
        chosen = torch.device((accelerator or "cpu") if device in (None, "", 0) else device)
    except (RuntimeError, TypeError, ValueError):
        raise MoDError(f'"{device}" is not a device. Try cpu, cuda, cuda:1 or mps.') from None
    if chosen.type != "cpu" and (
        accelerator is None
        or chosen.type != accelerator.type
        or (chosen.index or 0) >= torch.accelerator.device_count()
    ):
        raise MoDError(f"This PyTorch sees no {chosen} device. Leave --device out to use what there is.")
    return chosen


def pick_dtype(dtype: str | torch.dtype | None, device: torch.device) -> torch.dtype | str:
    """By default float32 on a CPU, and the checkpoint's own ("auto") on an accelerator."""
    if dtype is None:
        return torch.float32 if device.type == "cpu" else "auto"
    if dtype in ("auto", torch.float64, *DTYPES.values()):
        return dtype
    if not isinstance(dtype, str) or dtype not in DTYPES:
        raise MoDError(f'The dtype must be one of {", ".join(DTYPES)} or auto, not "{dtype}".')
    return DTYPES[dtype]


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
