"""Opening the models that commands are given, with errors that say what is wrong."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from transformers import AutoModelForCausalLM, PreTrainedModel

from hf_mod.checkpoint.arguments import Capacity
from hf_mod.checkpoint.configs import adapter_base
from hf_mod.checkpoint.devices import pick_device, pick_dtype
from hf_mod.checkpoint.names import Name, explained
from hf_mod.model.errors import MoDError
from hf_mod.model.modeling_mod import MoDForCausalLM


def load_model(name: Name, device: Any, dtype: Any, **options: Any) -> PreTrainedModel:
    """A routed or dense model, in `eval()`. A checkpoint that lacks a tensor is refused, not filled in at random."""
    if (base := adapter_base(name)) is not None:
        from peft import PeftModel  # it takes seconds to import

        model = load_model(base, device, dtype, **options)
        with explained(name):
            return PeftModel.from_pretrained(model, str(name)).merge_and_unload()
    device = pick_device(device)
    options = {"dtype": pick_dtype(dtype, device), "device_map": device, "trust_remote_code": False, **options}
    options["use_kernels"] = False  # on a GPU it would fetch code from the Hub, some of it without a backward pass
    with explained(name):
        model, info = AutoModelForCausalLM.from_pretrained(
            str(name), output_loading_info=True, ignore_mismatched_sizes=True, **options
        )
    if broken := sorted(info["missing_keys"]) or sorted(key for key, *_ in info["mismatched_keys"]):
        raise MoDError(f"The weights of {name} do not fit its config: {broken[0]} is missing or has another shape.")
    return model


@contextmanager
def routed_model(
    model: Name | MoDForCausalLM,
    budget: float | None,
    device: Any,
    dtype: Any,
    hold_budget: bool | None = None,
    capacity: Capacity | None = None,
) -> Iterator[Any]:
    """The model in `eval()` at this budget. One that is in memory already is left as it was found."""
    if isinstance(model, MoDForCausalLM) and (device is not None or dtype is not None):
        raise MoDError("device and dtype apply when a model is loaded. Move one that is in memory with .to().")
    routed = model if isinstance(model, MoDForCausalLM) else load_model(model, device, dtype)
    was_training, own = routed.training, (routed.config.budget, routed.config.hold_budget, routed.config.capacity)
    try:
        if budget is not None:
            routed.set_budget(budget)
        if capacity is not None:
            routed.set_capacity(capacity)
        if hold_budget is not None:
            routed.config.hold_budget = hold_budget
        yield routed.eval()
    finally:
        routed.train(was_training)
        routed.config.budget, routed.config.hold_budget, routed.config.capacity = own
