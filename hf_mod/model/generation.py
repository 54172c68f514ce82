"""The little that the stock `generate()` needs to be told about a routed model."""

from typing import Any

from torch import Tensor
from transformers import GenerationConfig, GenerationMixin

from .cache import prepare_cache
from .errors import MoDError


class RoutedGenerationMixin(GenerationMixin):
    def _prepare_cache_for_generation(
        self, generation_config: GenerationConfig, model_kwargs: dict[str, Any], *args: Any, **kwargs: Any
    ) -> None:
        # "hybrid" is a default that Gemma checkpoints carry, not a request.
        if generation_config.cache_implementation not in (None, "dynamic", "hybrid"):
            raise MoDError(
                f'cache_implementation="{generation_config.cache_implementation}" does not work with routing. '
                "Leave it unset."
            )
        if model_kwargs.get("cache") is not None:
            prepare_cache(self.config, model_kwargs["cache"])._is_user_defined = True
        elif generation_config.use_cache is not False:
            model_kwargs["cache"] = prepare_cache(self.config, None)

    def _get_candidate_generator(self, *args: Any, model_kwargs: dict[str, Any], **kwargs: Any) -> Any:
        """`budget`, `engine` and `trace` are the target's. A draft keeps its own."""
        for_draft = {name: value for name, value in model_kwargs.items() if name not in ("budget", "engine", "trace")}
        return super()._get_candidate_generator(*args, model_kwargs=for_draft, **kwargs)

    def init_continuous_batching(self, *args: Any, **kwargs: Any) -> Any:
        raise MoDError("Continuous batching and paged caches do not work with routing. Use generate().")

    def prepare_inputs_for_generation(
        self, input_ids: Tensor, next_sequence_length: int | None = None, inputs_embeds: Any = None, **kwargs: Any
    ) -> dict[str, Any]:
        # LongRoPE (Phi-3) changes every angle once the text outgrows the original context, so cached keys go stale.
        rope, cache = getattr(self.config.text_config, "rope_parameters", None) or {}, kwargs.get("cache")
        if rope.get("rope_type") == "longrope" and cache is not None and inputs_embeds is None:
            past, mask = cache.get_seq_length(), kwargs.get("attention_mask")
            before, after = (n if mask is None else int(mask[:, :n].sum(1).max()) for n in (past, input_ids.shape[1]))
            has_whole_text = input_ids.shape[1] - past == next_sequence_length
            if has_whole_text and 0 < before <= rope["original_max_position_embeddings"] < after:
                cache.reset()
                next_sequence_length = None
        inputs = super().prepare_inputs_for_generation(
            input_ids, next_sequence_length=next_sequence_length, inputs_embeds=inputs_embeds, **kwargs
        )
        return inputs | {"unrounded_logits": True}
