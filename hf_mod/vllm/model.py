"""The model class that vLLM loads."""

from collections.abc import Iterable

from torch import Tensor, nn
from vllm.config import VllmConfig
from vllm.model_executor.layers.logits_processor import LogitsProcessor
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead
from vllm.model_executor.models.interfaces import SupportsPP
from vllm.model_executor.models.utils import make_empty_intermediate_tensors_factory, maybe_prefix
from vllm.sequence import IntermediateTensors

from hf_mod.vllm import weights
from hf_mod.vllm.backbone import STREAM, Backbone, Skipping
from hf_mod.vllm.state import Part, RoutingState


class MoDForCausalLM(nn.Module, SupportsPP):
    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        super().__init__()
        self.config = config = vllm_config.model_config.hf_config
        self.model = Backbone(vllm_config=vllm_config, prefix=maybe_prefix(prefix, "model"))
        self.make_empty_intermediate_tensors = make_empty_intermediate_tensors_factory([STREAM], config.hidden_size)
        self.lm_head = None
        if self.model.is_last:
            head = ParallelLMHead(config.vocab_size, config.hidden_size, prefix=maybe_prefix(prefix, "lm_head"))
            self.lm_head = head.tie_weights(self.model.embed_tokens) if config.tie_word_embeddings else head
            cap = getattr(config.text_config, "final_logit_softcapping", None)
            self.logits_processor = LogitsProcessor(config.vocab_size, soft_cap=cap)

    @staticmethod
    def get_model_state_cls() -> type[RoutingState]:
        return RoutingState

    def embed_input_ids(self, input_ids: Tensor) -> Tensor:
        return self.model.embed(input_ids)

    def forward(
        self,
        input_ids: Tensor | None,
        positions: Tensor,
        intermediate_tensors: IntermediateTensors | None = None,
        inputs_embeds: None = None,
        thresholds: Tensor | None = None,
        skipping: Skipping | None = None,
        part: Part | None = None,
    ) -> Tensor | IntermediateTensors:
        """The last three come from `RoutingState`. With a `part`, the inputs hold only its tokens."""
        inputs = input_ids, positions, intermediate_tensors, thresholds
        if part is None:
            return self.model(*inputs) if skipping is None else self.model.decode(*inputs, skipping)
        if len(positions):
            with part.context:
                part.hidden[part.tokens] = self.forward(*inputs[:3], None, thresholds, skipping)
        return part.hidden

    def compute_logits(self, hidden_states: Tensor) -> Tensor | None:
        return self.logits_processor(self.lm_head, hidden_states)

    def load_weights(self, tensors: Iterable[tuple[str, Tensor]]) -> set[str]:
        weights.load(self.model, None if self.config.tie_word_embeddings else self.lm_head, tensors)
        return {name for name, _ in self.named_parameters()}
