"""Keeping an index that has no embedding from the look-up. On a GPU it would end the process."""

import torch
from torch import Tensor

from .decoder import Decoder
from .errors import MoDError
from .modules import look_up


def vocabulary_size(decoder: Decoder) -> int:
    return getattr(decoder.get_input_embeddings(), "num_embeddings", decoder.config.text_config.vocab_size)


def is_readable(indices: Tensor, decoding: bool = False) -> bool:
    """Whether the host may look at the values. That would break a compiled graph, or make a decode step wait."""
    return not (torch.compiler.is_compiling() or indices.is_meta or (decoding and not indices.is_cpu))


def check_range(name: str, indices: Tensor, size: int) -> None:
    if indices.dtype not in (torch.int64, torch.int32):
        raise MoDError(f"{name} must be whole numbers, in int64 or int32, not {indices.dtype}.")
    if indices.numel() and is_readable(indices):
        low, high = torch.stack(indices.aminmax()).tolist()
        if low < 0 or high >= size:
            raise MoDError(f"{name} holds {low if low < 0 else high}, but this model takes only 0 to {size - 1}.")


def guarded(decoder: Decoder, ids: Tensor, decoding: bool) -> tuple[Tensor, Tensor | None]:
    """The ids, checked. If they cannot be read, their embeddings come too, with NaN for an id that has none."""
    size = vocabulary_size(decoder)
    if is_readable(ids, decoding) or ids.is_floating_point():
        check_range("input_ids", ids, size)
        return ids, None
    valid = ids.clamp(0, size - 1)
    embeds = look_up(decoder.get_input_embeddings(), valid, None)
    return valid, embeds.masked_fill((valid != ids)[..., None], torch.nan)
