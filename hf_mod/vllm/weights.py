"""From a checkpoint's tensors to this rank's shards of them."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers.pytorch_utils import Conv1D
from vllm.distributed import get_tp_group

from hf_mod.model.errors import MoDError
from hf_mod.model.question_router import Estimator
from hf_mod.vllm.backbone import Backbone
from hf_mod.vllm.layer import Shard

Loader = Callable[[Tensor], object]


def load(backbone: Backbone, head: Any, weights: Iterable[tuple[str, Tensor]]) -> None:
    """`head` is None where it is another rank's, or tied to the embeddings."""
    known = {"lm_head.weight", *(f"model.{name}" for name in backbone.reference.state_dict())}
    loaders = _loaders(backbone)
    if head is not None:
        loaders["lm_head.weight"] = partial(head.weight.weight_loader, head.weight)
    for name, tensor in weights:
        if name not in known:
            raise MoDError(f"The checkpoint has a tensor {name}, which its config has no place for.")
        if name in loaders:
            loaders.pop(name)(tensor)
    if loaders:
        raise MoDError(f"The checkpoint lacks {len(loaders)} of the tensors that its config needs: {min(loaders)}.")


def _loaders(backbone: Backbone) -> dict[str, Loader]:
    reference, loaders = backbone.reference, dict[str, Loader]()
    shards = {stock: own for layer in backbone.layers for stock, own in getattr(layer, "shards", {}).items()}
    for path, tensor in reference.state_dict(keep_vars=True).items():
        owner, _, name = path.rpartition(".")
        module, path = reference.get_submodule(owner), f"model.{path}"
        if module in shards:
            loaders[path] = partial(_load_projection, shards[module], name, isinstance(module, Conv1D))
        elif module is reference.get_input_embeddings() and (embedding := backbone.embed_tokens) is not None:
            loaders[path] = partial(embedding.weight.weight_loader, embedding.weight)
        elif isinstance(module, Estimator) and not tensor.is_meta:
            loaders[path] = partial(_load_estimator, module, tensor, reference.costs.shape.kv_heads)
        elif not tensor.is_meta:
            loaders[path] = partial(_copy, tensor, path)
    return loaders


def _copy(target: Tensor, name: str, tensor: Tensor) -> None:
    if tensor.shape != target.shape:
        raise MoDError(f"{name} has the shape {list(tensor.shape)}, and the config needs {list(target.shape)}.")
    target.data.copy_(tensor)


def _load_projection(shards: list[Shard], name: str, transposed: bool, tensor: Tensor) -> None:
    tensor = tensor.t() if transposed else tensor
    for shard, own in zip(shards, tensor.split([shard.rows or len(tensor) for shard in shards]), strict=True):
        parameter = getattr(shard.linear, name)
        if shard.copies > 1:
            heads = get_tp_group().world_size // shard.copies
            own = own.unflatten(0, (heads, -1)).repeat_interleave(shard.copies, 0).flatten(0, 1)
        parameter.weight_loader(parameter, own, *[] if shard.shard_id is None else [shard.shard_id])


def _load_estimator(estimator: Estimator, target: Tensor, kv_heads: int, tensor: Tensor) -> None:
    """A rank estimates its own heads."""
    group, own = get_tp_group(), estimator.heads[1]
    first = group.rank_in_group * kv_heads // group.world_size
    with torch.no_grad():
        target.copy_(tensor.unflatten(1, (2, kv_heads, -1)).narrow(2, first, own).flatten(1, 3))
