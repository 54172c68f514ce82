"""One process or many. Accelerate starts and joins them; they each hold the whole model (DDP) or a shard (FSDP2)."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from datetime import timedelta
from typing import Any, TypeVar

import torch
from accelerate import Accelerator, DistributedDataParallelKwargs, InitProcessGroupKwargs
from accelerate.state import AcceleratorState, is_initialized
from accelerate.tracking import get_available_trackers
from accelerate.utils import broadcast_object_list
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from hf_mod.checkpoint.devices import pick_device
from hf_mod.finetune.settings import Settings
from hf_mod.model.errors import MoDError

T = TypeVar("T")

PATIENCE = timedelta(hours=6)  # the others wait while the main process samples, calibrates or writes


def _is_set(variable: str, default: str = "false") -> bool:
    return os.environ.get(variable, default).lower() in ("true", "1", "full_shard")


def shards() -> int:
    """How many processes share the weights out."""
    return int(os.environ.get("WORLD_SIZE", 1)) if _is_set("ACCELERATE_USE_FSDP") else 1


def is_sharded(tensor: Tensor) -> bool:
    return hasattr(tensor, "full_tensor")


def whole(tensor: Tensor) -> Tensor:
    """For a sharded tensor, every process must call this."""
    return (tensor.full_tensor() if is_sharded(tensor) else tensor).detach()  # type: ignore[attr-defined]


def like(value: Tensor, model: Any) -> Tensor:
    """A whole `value`, on the device of the tensor `model` and sharded as that is."""
    if not is_sharded(model):
        return value.to(model.device)
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(value, model.device_mesh, model.placements, src_data_rank=None)


class Processes:
    def __init__(self, settings: Settings, logs: str) -> None:
        available = [str(tracker) for tracker in get_available_trackers()]
        if missing := [name for name in settings.log_with or [] if name not in available]:
            raise MoDError(f'The tracker "{missing[0]}" is not installed. Installed: {", ".join(available) or "none"}.')
        if _is_set("ACCELERATE_USE_DEEPSPEED") or _is_set("ACCELERATE_USE_MEGATRON_LM"):
            raise MoDError("DeepSpeed and Megatron are not supported. Launch with DDP or FSDP2.")
        launched = int(os.environ.get("WORLD_SIZE", 1))
        self.sharded = shards() > 1
        unsupported = _is_set("FSDP_CPU_RAM_EFFICIENT_LOADING") or _is_set("FSDP_OFFLOAD_PARAMS")
        # Weights that stayed gathered after a pass without gradients would be taken for the ones to train.
        unsupported |= not _is_set("FSDP_RESHARD_AFTER_FORWARD", "true")
        if self.sharded and (os.environ.get("FSDP_VERSION") != "2" or unsupported):
            raise MoDError(
                "Sharding needs fsdp_version: 2, fsdp_reshard_after_forward: true, fsdp_offload_params: false and "
                "fsdp_cpu_ram_efficient_loading: false in Accelerate's config."
            )
        chosen, self._first = pick_device(settings.device), not is_initialized()
        # Unless it is told, Accelerate leaves CPU processes unjoined. Mixed precision is left to the loop, because
        # Accelerate scales losses only for stock optimisers. Its state is global, and only the first user may set it.
        state = {"cpu": chosen.type == "cpu", "mixed_precision": "no"} if self._first else {}
        handlers = [DistributedDataParallelKwargs(broadcast_buffers=False), InitProcessGroupKwargs(timeout=PATIENCE)]
        self.accelerator = Accelerator(**state, log_with=settings.log_with, project_dir=logs, kwargs_handlers=handlers)
        self.count, self.index = self.accelerator.num_processes, self.accelerator.process_index
        self.windows_per_step = settings.windows_per_process * self.count
        self.main, self.device = self.accelerator.is_main_process, self.accelerator.device if launched > 1 else chosen
        if self.count != launched:
            raise MoDError("The processes did not join. Start them with `accelerate launch`, or with `torchrun`.")

    def release(self) -> None:
        """Leave Accelerate as it was found, so that the caller can set it up another way."""
        if self._first and self.count == 1:
            AcceleratorState._reset_state(reset_partial_state=True)

    def wrap(self, objective: nn.Module) -> nn.Module:
        if self.sharded:
            return self._shard(objective)
        return self.accelerator.prepare(objective) if self.count > 1 else objective

    def _shard(self, objective: nn.Module) -> nn.Module:
        """FSDP gathers a module's weights when it is called. A routed pass calls no layer, so the projections are what
        is sharded: every process calls each, in the same order, because a text's first token runs every unit."""
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        options: dict[str, Any] = {"mesh": init_device_mesh(self.device.type, (self.count,))}
        options["reshard_after_forward"] = True
        for name, module in objective.named_modules():
            experts = "gate_up_proj" in module._parameters and not name.endswith(".base_layer")  # LoRA's stay whole
            if (experts or isinstance(module, nn.Linear | Conv1D)) and ".backbone." in name and ".lora_" not in name:
                fully_shard(module, **options)
        objective.to(self.device)
        replicated = {parameter for parameter in objective.parameters() if not is_sharded(parameter)}
        fully_shard(objective, ignored_params=replicated, **options)
        return objective

    @contextmanager
    def accumulating(self, wrapped: Any, last: bool) -> Iterator[None]:
        """Around each forward and backward pass of a step. After the `last`, gradients are means over the processes."""
        with nullcontext() if last or self.count == 1 or self.sharded else wrapped.no_sync():
            yield
        if last and self.sharded:
            gradients = [p.grad for p in wrapped.parameters() if p.grad is not None and not is_sharded(p)]
            means = self.add_up(torch.cat([gradient.flatten() for gradient in gradients])) / self.count
            for gradient, mean in zip(gradients, means.split([g.numel() for g in gradients]), strict=True):
                gradient.copy_(mean.view_as(gradient))

    def from_main(self, compute: Callable[[], T]) -> T:
        """What the main process alone works out, in every process."""
        return broadcast_object_list([compute() if self.main else None])[0]

    def agreed(self, opinion: bool) -> bool:
        """The main process's, since rounding could make two differ."""
        return self.from_main(lambda: opinion)

    def add_up(self, tensor: Tensor) -> Tensor:
        return self.accelerator.reduce(tensor, "sum")
