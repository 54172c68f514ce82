"""A decode step's vectors from a quantised embedding. PyTorch needs some forty operators to unpack one."""

import ctypes

import torch
from torch import Tensor

from hf_mod.engines.cpu.compiler import compiled
from hf_mod.engines.cpu.kernels.embedding import unpack
from hf_mod.engines.plan import UnsupportedError, lower_matrix
from hf_mod.model.batch import Batch
from hf_mod.model.decoder import Decoder
from hf_mod.model.quantized_layers import GROUP_INPUTS, PANEL_OUTPUTS, QuantizedEmbedding

_Unpack = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * unpack.__code__.co_argcount)


def look_up(decoder: Decoder, batch: Batch) -> Tensor | None:
    """[tokens, width] of float32. None leaves it to the module itself."""
    module = decoder.get_input_embeddings()
    if type(module) is not QuantizedEmbedding or batch.ids is None or batch.embeds is not None:
        return None
    try:
        matrix, kernel = lower_matrix(module), _Unpack(compiled(unpack))
    except UnsupportedError:
        return None
    ids, packed, width = batch.flatten(batch.ids).tolist(), matrix.weight, matrix.inputs
    if not (packed.is_cpu and all(0 <= token < matrix.outputs for token in ids)):
        return None
    assert matrix.per_input is not None
    vectors = torch.empty(len(ids), width, dtype=torch.float32, device="cpu")
    layout = matrix.per_input.data_ptr(), matrix.bits, GROUP_INPUTS[matrix.bits], width
    for at, token in enumerate(ids):
        panel, lane = divmod(token, PANEL_OUTPUTS)
        kernel(packed.data_ptr() + panel * packed.stride(0), lane, *layout, vectors.data_ptr() + 4 * width * at)
    return vectors if module.scale == 1 else vectors.mul_(module.scale)
