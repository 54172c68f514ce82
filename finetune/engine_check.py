"""The engine of a run's passes without gradients. One that cannot take them says so before the long work."""

from contextlib import nullcontext

import torch

from hf_mod.calibration.engine_check import can_refuse, use_engine
from hf_mod.finetune.settings import Settings
from hf_mod.finetune.student import precision
from hf_mod.model.errors import MoDError
from hf_mod.model.modeling_mod import MoDForCausalLM


def insist_on_reference(engine: str, what: str) -> None:
    """For what is added to the model only after sampling and calibration, too late to try the engine on it."""
    if can_refuse(engine):
        raise MoDError(f'The "{engine}" engine cannot run {what}. Use the "auto" or the "torch" engine.')


@torch.no_grad()
def use(engine: str, model: MoDForCausalLM, teacher: MoDForCausalLM | None, settings: Settings) -> None:
    """Set the engine of both models, and try one that can refuse on the teacher's pass of a training step."""
    use_engine(model, engine)
    if teacher is not None:
        teacher.set_engine(engine)
    if not can_refuse(engine):
        return
    decoder, device = (teacher or model).model, model.device
    packed = settings.data is not None and settings.packing == "apart" and settings.lm_weight != 1
    positions = torch.tensor([[0, 1, 0, 1] if packed else [0, 1, 2, 3]], device=device)
    with precision(settings, device) if settings.lm_weight != 1 else nullcontext():
        decoder.decode(decoder.batch(torch.zeros_like(positions), None, positions), use_cache=False, budget=1.0)
