"""The calibration within a conversion: gather its text, fit each set of routers, and measure the result."""

import hashlib
from typing import Any, NamedTuple

from torch import Tensor
from transformers import PreTrainedModel

from hf_mod.calibration.calibrate import calibrate
from hf_mod.calibration.engine_check import use_engine
from hf_mod.calibration.mixing import budget_samples, mixed_samples
from hf_mod.calibration.workspace import Workspace
from hf_mod.checkpoint.devices import dtype_name
from hf_mod.checkpoint.recipe import Step
from hf_mod.checkpoint.stored import digest
from hf_mod.checkpoint.wrapping import attach_routing
from hf_mod.checkpoint.writing import routing_state
from hf_mod.data import Tokens
from hf_mod.data.samples import Samples
from hf_mod.evaluation.scoring import measure
from hf_mod.model.configuration_mod import MoDConfig
from hf_mod.model.modeling_mod import MoDForCausalLM

CHECK_WINDOWS = 4  # of those that were fitted on, if none could be held out


class Job(NamedTuple):
    """The arguments of `mixed_samples`."""

    text: Tokens | None
    tokenizer: Any
    tokens: int
    length: int
    mix: float
    seed: int

    def run(
        self, dense: PreTrainedModel, logits: Tensor, config: MoDConfig, engine: str, work: Workspace, step: Step
    ) -> dict[str, Tensor]:
        """The routing weights for `dense`, which its `logits` on a fixed input identify. `step` gets the figures."""
        model = attach_routing(dense, config)
        use_engine(model, engine)
        work.claim([*self._identity(), digest(logits), config.to_json_string(), dtype_name(dense.dtype)])
        samples, held_out = self._samples(model, work)
        prompts = config.prompt_budgets is not None
        for prompt in [False] * config.has_routes + [True] * prompts:
            calibrate(model, samples, prompt, work, self.seed, for_budgets=budget_samples(self.text, samples))
        step.settings |= {"tokens": samples.ids.numel(), "length": samples.length, "dtype": dtype_name(dense.dtype)}
        step.settings |= {"mix": None if self.text is None else self.mix}
        checked = held_out or samples[:CHECK_WINDOWS]
        step.results = measure(model, checked if prompts else checked.without_prompts()) | {"held_out": bool(held_out)}
        return routing_state(model)

    def _identity(self) -> list[Any]:
        arrays = () if self.text is None else (self.text.ids, self.text.marks)
        hashes = [hashlib.sha256(array.tobytes()).hexdigest() for array in arrays if array is not None]
        return [*hashes, self.tokens, self.length, self.mix, self.seed]

    def _samples(self, model: MoDForCausalLM, work: Workspace) -> tuple[Samples, Samples]:
        """They are kept, since another device would not write the same text again."""
        if "samples" not in work:
            parts = mixed_samples(model, self.tokenizer, self.text, self.tokens, self.length, self.seed, self.mix)
            both = Samples.join(parts)
            work.save("samples", both.tensors(), [both.kinds, len(parts[0])])
        tensors, (kinds, learnt) = work.load("samples")
        both = Samples(**tensors, kinds=tuple(kinds))
        return both[:learnt], both[learnt:]
