"""`MoDModel` and `MoDForCausalLM`: a stock backbone, run unit by unit behind routers."""

from collections.abc import Container, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoModel, Cache, PreTrainedModel
from transformers import initialization as init
from transformers.utils import can_return_tuple
from transformers.utils.deprecation import deprecate_kwarg

from .batch import Batch
from .budgets import BudgetTable, Setting, even_capacities, normal_threshold
from .configuration_mod import BUDGETS, FORMAT_VERSION, MoDConfig, PromptBudget
from .decoding import LastSettings, NextTokens
from .dynamic_cache import is_skimmed, is_static, prepare_cache
from .engine import Engine, ForwardPass
from .engine_registry import REFERENCE, candidate, check_engine, choose, forget
from .errors import MoDError
from .experts import warn_if_unadapted
from .families import family_named
from .flops import Costs, Unit
from .format_2_int8 import Stored, add_stand_ins, unpack
from .generation import RoutedGenerationMixin
from .kv_dtypes import check_kv_dtype
from .layer_adapter import LayerAdapter
from .longrope import goes_stale, original_context
from .losses import IGNORED, insist_on, next_token_labels
from .modules import call, look_up, project
from .outputs import MoDCausalLMOutput, MoDModelOutput
from .passes import make_pass, prompt_budget_of, run_pass, skims, want_only
from .prompts import Prompt, fill_static, warn_harness
from .pushing import PushingMixin
from .quantized_layers import QuantizedLinear, add_quantized_layers, bits_of
from .question_pass import question_pass
from .question_router import Estimator, Gate, QuestionRouter, Router
from .routers import Affine, Route
from .selection import Decision
from .token_ids import check_range, guarded, vocabulary_size
from .trace import Trace
from .trainers import has_fused_head, with_routing_loss
from .unrouted import stock_pass

_QUESTION_PARTS = "question_router.gate", "question_router.router"


class MoDPreTrainedModel(PreTrainedModel):
    config: MoDConfig
    base_model_prefix = "model"
    supports_gradient_checkpointing = True
    _supports_sdpa = True
    _skip_keys_device_placement = ["cache"]
    _keep_in_fp32_modules_strict = ["routes", "budget_table", "prompt_routes", "prompt_table", *_QUESTION_PARTS]

    @classmethod
    def from_pretrained(
        cls, *args: Any, use_kernels: bool | None = False, engine: str = "auto", kv_dtype: str = "auto", **kwargs: Any
    ) -> Any:
        """Hub kernels are off unless asked for. A routed pass has its own RoPE and norms, and would not use them."""
        check_engine(engine)
        check_kv_dtype(kv_dtype)
        loaded = super().from_pretrained(*args, use_kernels=use_kernels, **kwargs)
        model = loaded[0] if isinstance(loaded, tuple) else loaded
        if model.config.int8:
            model._unpack_format_2()
        model.set_engine(engine)
        model.set_kv_dtype(kv_dtype)
        model._outrank_generation_config(*model.config._overridden.intersection(BUDGETS))
        # A mapped file leaves small tensors unaligned, and some kernels then round differently than before the save.
        for module in model.modules():
            for parameter in module.parameters() if isinstance(module, Affine) else ():
                parameter.data = parameter.data.clone()
        return loaded

    def _unpack_format_2(self) -> None:
        unpack(self)
        self.config.int8, self.config.backbone_trained = False, True  # it is still not its source

    def save_pretrained(self, *args: Any, **kwargs: Any) -> None:
        generation: Any = getattr(self, "generation_config", None)
        if any(hasattr(generation, name) for name in BUDGETS):
            generation._from_model_config = False  # or loading would drop the entries that Transformers does not know
        super().save_pretrained(*args, **kwargs)

    @classmethod
    def _can_set_experts_implementation(cls) -> bool:
        return True  # the backbone decides

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, with_routing_loss(value) if name == "forward" and has_fused_head(value) else value)
        if name == "peft_config":  # PEFT sets it once its layers are in place
            warn_if_unadapted(self, value)

    @torch.no_grad()
    def _init_weights(self, module: nn.Module) -> None:
        if isinstance(module, Affine):
            init.normal_(module.weight, std=module.initial_std)
            init.zeros_(module.bias)
        elif isinstance(module, Estimator):
            init.normal_(module.weight, std=module.weight.shape[-1] ** -0.5)
            init.zeros_(module.bias)
        elif isinstance(module, Gate):
            init.zeros_(module.centre)
            init.zeros_(module.radius)  # it is shut until it is fitted
        elif isinstance(module, Router):
            init.ones_(module.scale)
        elif isinstance(module, BudgetTable):
            capacities = even_capacities(self.config, module.budgets(self.config))
            init.copy_(module.capacities, capacities)
            init.copy_(module.thresholds, normal_threshold(capacities))
            module.note_capacities()
        elif isinstance(module, nn.Linear):
            init.normal_(module.weight, std=self.config.text_config.initializer_range)

    def set_budget(self, budget: float | None) -> None:
        """Spend this share of the dense decoder's FLOPs from now on, and in checkpoints saved from now on.

        1.0 turns routing off. None takes a top-k model back to its `capacity`.
        """
        self.config.check_budget(budget)
        self.config.budget = None if budget is None else float(budget)
        self._outrank_generation_config("budget")

    def set_prompt_budget(self, budget: PromptBudget | None) -> None:
        """Spend this share of the dense decoder's FLOPs on prompts from now on. With None, they follow `budget`."""
        self.config.check_prompt_budget(budget)
        self.config.prompt_budget = budget if budget is None or isinstance(budget, str) else float(budget)
        self._outrank_generation_config("prompt_budget")

    def _outrank_generation_config(self, *budgets: str) -> None:
        """A budget that has just been asked for would otherwise lose to an older one in `generate`."""
        for name in budgets:
            if hasattr(getattr(self, "generation_config", None), name):
                delattr(self.generation_config, name)

    def set_engine(self, engine: str) -> None:
        """Run on this engine from now on: "auto", "torch", "cpu" or "cuda". It is not saved with a checkpoint."""
        check_engine(engine)
        self.base_model.engine = engine

    def set_kv_dtype(self, kv_dtype: str) -> None:
        """Store keys and values as "float32", "bfloat16", "float16" or "int8" from now on, or for "auto" as the
        backbone's dtype. It is not saved with a checkpoint."""
        check_kv_dtype(kv_dtype)
        self.base_model.kv_dtype = kv_dtype

    def set_capacity(self, capacity: float | Sequence[float]) -> None:
        """Let this share of the tokens through each router of a top-k model, from now on and in place of any budget.

        A sequence has one share for each of `config.routed_layers`.
        """
        self.config.set_capacity(capacity)
        self._outrank_generation_config("budget")


class MoDModel(MoDPreTrainedModel):
    """The routed decoder, without a head."""

    engine = kv_dtype = "auto"

    def __init__(self, config: MoDConfig) -> None:
        config.check()
        super().__init__(config)
        self.backbone = AutoModel.from_config(config.text_config)
        self.routes, self.budget_table = self._new_routes(config.has_routes), BudgetTable(config)
        self.prompt_routes = self._new_routes(config.prompt_budgets is not None)
        self.prompt_table: Any = None if config.prompt_budgets is None else BudgetTable(config, prompt=True)
        self.question_router: Any = None if config.skim_layers is None else QuestionRouter(config)
        self.family = family_named(config.text_config.model_type)
        self.costs = Costs(config)
        self.gradient_checkpointing = False
        self._last_settings = LastSettings()
        kinds = "block", "attention", "mlp", "experts"
        self._possible_units = [[Unit(layer, kind) for kind in kinds] for layer in range(config.num_hidden_layers)]
        self.post_init()
        if config.quantization:
            add_quantized_layers(self)
        elif config.int8:
            add_stand_ins(self)

    def _new_routes(self, any_: bool) -> Any:
        return nn.ModuleDict({unit.name: Route(self.config, unit) for unit in self.config.routed_units() if any_})

    def routing(self, prompt: bool) -> tuple[Any, BudgetTable]:
        """The routes and the table of one budget: the prompt's, or every token's."""
        return (self.prompt_routes, self.prompt_table) if prompt else (self.routes, self.budget_table)

    def routing_modules(self) -> dict[str, nn.Module]:
        """All that conversion adds to the backbone, by name."""
        return {name: module for name, module in self.named_children() if name != "backbone"}

    def add_routing(self, prompt: bool) -> None:
        """Give the model fresh routes, and a table around the config's budget, in place of any of this kind."""
        config, device = self.config, self.budget_table.thresholds.device
        if prompt:
            config.prompt_budgets, config.format_version = config.default_prompt_budgets(), FORMAT_VERSION
        else:
            config.budgets = config.default_budgets()
        routes, table = self._new_routes(True), BudgetTable(config, prompt)
        for module in (*routes.modules(), table):
            self._init_weights(module)
        routes, table = routes.to(device).train(self.training), table.to(device)
        if prompt:
            self.prompt_routes, self.prompt_table = routes, table
        else:
            self.routes, self.budget_table = routes, table
        if not config.has_routes:
            self.routes = self._new_routes(False)

    def get_input_embeddings(self) -> nn.Module:
        return self.backbone.get_input_embeddings()

    def set_input_embeddings(self, value: nn.Module) -> None:
        self.backbone.set_input_embeddings(value)

    @deprecate_kwarg("past_key_values", "6.0.0", new_name="cache")
    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        cache: Cache | None = None,
        inputs_embeds: Tensor | None = None,
        **kwargs: Any,
    ) -> MoDModelOutput:
        """Takes the arguments of `MoDForCausalLM.forward`, less `labels` and `logits_to_keep`."""
        inputs = input_ids, attention_mask, position_ids, cache, inputs_embeds
        if not self.routes_prompt(kwargs) and (stock := stock_pass(self, *inputs, **kwargs)) is not None:
            return stock
        batch = self.batch(*inputs, kwargs.get("token_type_ids"))
        if is_skimmed(cache):
            raise MoDError("This KV cache holds a skimmed prompt. Only the model with its head can go on from it.")
        output = self.decode(batch, cache, **kwargs)
        output.last_hidden_state = self.rounded(output.last_hidden_state)
        if output.routing_loss is not None:
            if self.config.routing_loss_weight:  # trainers that bring their own head call this, and know of no loss
                insist_on(output.routing_loss, output.last_hidden_state)
            kwargs.get("token_routing_losses", []).append(batch.unflatten(output.routing_loss))
            output.routing_loss = output.routing_loss.mean()
        return output

    def batch(
        self,
        input_ids: Tensor | None,
        mask: Tensor | None = None,
        positions: Tensor | None = None,
        cache: Cache | None = None,
        embeds: Tensor | None = None,
        token_types: Tensor | None = None,
        generated: bool = False,
    ) -> Batch:
        """The inputs of a pass, checked. If `generate` has `generated` the tokens, their values need no look."""
        if (input_ids is None) == (embeds is None):
            raise MoDError("Pass either input_ids or inputs_embeds.")
        given: Any = input_ids if embeds is None else embeds
        shape = given.shape if embeds is None else given.shape[:-1]
        if len(shape) != 2 or 0 in shape:
            raise MoDError(f"The input must be [sequences, tokens] and not empty. It is {list(shape)}.")
        past = 0 if cache is None else prepare_cache(self.config, cache).get_seq_length()
        if generated and past and shape[1] == 1 and (mask is None or mask.shape == (shape[0], past + 1)):
            batch: Batch = NextTokens(shape[0], past, mask, positions, given.device)
        else:
            batch = Batch(shape[0], shape[1], past, mask, positions, given.device)
            if input_ids is not None:
                input_ids, embeds = guarded(self, input_ids, decoding=past > 0 and shape[1] == 1)
            if token_types is not None and self.family.learned_positions:
                check_range("token_type_ids", token_types, vocabulary_size(self))
        if goes_stale(self.config, mask, past, past + batch.length):
            raise MoDError(
                "With LongRoPE, the cached keys are of no use once the text outgrows "
                f"{original_context(self.config)} tokens. Pass the whole text again, without the KV cache."
            )
        batch.ids, batch.embeds, batch.token_types = input_ids, embeds, token_types
        if self.family.learned_positions:
            limit = self.config.text_config.max_position_embeddings
            if past + batch.length > limit and int(batch.positions.max()) >= limit:
                raise MoDError(f"The text is longer than the {limit} tokens that this model has positions for.")
            if positions is not None and not batch.generated:
                check_range("position_ids", batch.positions, limit)
        return batch

    def embed(
        self, batch: Batch, dtype: torch.dtype | None = None, rotary: bool = True, vectors: Tensor | None = None
    ) -> Tensor:
        """The residual stream at the first layer, [tokens, width], in `dtype` or the model's. It sets `batch.rotary`
        too, unless the caller has no use for that. An engine that has looked the tokens up gives their `vectors`."""
        family, backbone = self.family, self.backbone
        dtype = self.backbone_dtype() if dtype is None and self.config.quantization else dtype
        if vectors is not None:
            x = vectors
        elif batch.embeds is not None:
            x = batch.flatten(batch.embeds)
        else:  # padding is not looked up: one long chunk beside many decode steps is mostly padding
            assert batch.ids is not None
            ids = batch.ids if batch.cells is None else batch.flatten(batch.ids)[None]
            x = look_up(self.get_input_embeddings(), ids, dtype).flatten(0, 1)
        x = x.to(batch.order.device, dtype)
        if family.learned_positions:
            x = x + look_up(getattr(backbone, family.learned_positions), batch.positions[None], dtype)[0]
            if batch.token_types is not None:
                x = x + batch.flatten(look_up(self.get_input_embeddings(), batch.token_types, dtype))
        elif rotary and len(x):  # a chunk of a prompt can be all padding
            batch.rotary = self.angles(x, batch.positions, batch.rope_length)
        return getattr(backbone, family.embedding_dropout)(x) if family.embedding_dropout else x

    def angles(
        self, x: Tensor, positions: Tensor, length: int | None = None
    ) -> dict[str | None, tuple[Tensor, Tensor]]:
        """`Batch.rotary` for these positions in a text of this `length`, with the dtype and device of `x`."""
        backbone, count, rotary = self.backbone, len(positions), {}
        if length is not None:  # LongRoPE goes by the highest position that it is given
            positions = torch.cat([positions, positions.new_tensor([length - 1])])
        for kind in sorted(set(backbone.config.layer_types)) if self.family.rotary_per_layer_type else [None]:
            angles = backbone.rotary_emb(x, positions[None], *([kind] if kind else []))
            cos, sin = (each[0, :count, None].to(x.device) for each in angles)
            first, second = sin.chunk(2, -1)
            rotary[kind] = cos, torch.cat([-first, second], -1)
        return rotary

    def final_norm(self, x: Tensor) -> Tensor:
        return call(getattr(self.backbone, self.family.final_norm), x)

    def rounded(self, x: Any) -> Any:
        """An engine's float32 result in the backbone's dtype, as the PyTorch reference would give it."""
        plain = x.is_meta or torch.is_grad_enabled() or torch.is_autocast_enabled(x.device.type)
        return x if plain else x.to(self.backbone_dtype())

    def backbone_dtype(self) -> torch.dtype:
        return next(getattr(self.backbone, self.family.final_norm).parameters()).dtype

    def layer_adapters(self) -> list[LayerAdapter]:
        modules = getattr(self.backbone, self.family.layers)
        return [LayerAdapter(module, index, self.family, self.costs.shape) for index, module in enumerate(modules)]

    def settings(self, budget: float | None, topk: bool = False, decoding: bool = False) -> dict[Unit, Setting]:
        """The capacity and threshold of each unit that is routed at this budget."""
        if budget == 1:
            return {}
        if topk or torch.compiler.is_compiling():
            settings = self.budget_table(self.config, budget, topk)
        else:
            settings = self._last_settings(self.budget_table, self.config, budget, reuse=decoding)
        return self._by_unit(settings)

    def prompt_settings(self, budget: float) -> dict[Unit, Setting]:
        return {} if budget == 1 else self._by_unit(self.prompt_table(self.config, budget))

    def _by_unit(self, settings: list[Setting | None]) -> dict[Unit, Setting]:
        pairs = zip(self.costs.units, settings, strict=True)
        return {unit: setting for unit, setting in pairs if setting is not None}

    def routes_prompt(self, options: dict[str, Any]) -> bool:
        """Whether these options of `forward` name a prompt, and a budget that sets it apart from the other tokens."""
        if options.get("prompt_length") is None and options.get("prompt_mask") is None:
            return False
        return prompt_budget_of(self.config, options.get("budget"), options.get("prompt_budget")) is not None

    def units(self, routed: Container[Unit]) -> list[Unit]:
        """Every unit in turn. A block that is not among the `routed` runs as its two halves."""
        units = []
        for block, attention, mlp, experts in self._possible_units:
            units += [block] if block in routed else [attention, experts if experts in routed else mlp]
        return units

    def run_unit(
        self, unit: Unit, x: Tensor, batch: Batch, setting: Setting | None, prompt: Tensor | None = None
    ) -> tuple[Tensor, Decision | None]:
        """The stream `x` after one unit, with causal routing or for None dense. `batch` has been embedded.

        Given the tokens of a `prompt`, it routes those alone, by the prompt's router.
        """
        settings = {} if setting is None else {unit: setting}
        forward = ForwardPass(batch, [unit], settings, stream=x)
        if prompt is not None and setting is not None:
            forward.settings, forward.prompt = {}, Prompt(prompt, settings, setting.capacity)
        result = choose(self.engine, self, forward).engine.run(self, forward)
        return result.hidden.to(x.dtype), result.decisions().get(unit)

    def decode(self, batch: Batch, cache: Cache | None = None, **options: Any) -> MoDModelOutput:
        """The layers and the last norm, with the options of `passes.make_pass` and `passes.run_pass`.

        Unlike `forward`, it gives `routing_loss` for each token, and an engine's float32 is not rounded.
        """
        return run_pass(self, make_pass(self, batch, cache, **options), **options)[0]

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        forget(self)
        return super()._apply(*args, **kwargs)


class MoDForCausalLM(PushingMixin, MoDPreTrainedModel, RoutedGenerationMixin):
    """The routed decoder with its language-model head."""

    _tied_weights_keys = {"lm_head.weight": "model.backbone.embed_tokens.weight"}
    get_compiled_call = RoutedGenerationMixin.get_compiled_call  # `PreTrainedModel` comes first, and has one too

    def __init__(self, config: MoDConfig) -> None:
        super().__init__(config)
        self.model = MoDModel(config)
        self.lm_head: Any = nn.Linear(config.text_config.hidden_size, config.text_config.vocab_size, bias=False)
        self._prepare_head()
        self.post_init()

    def _prepare_head(self) -> None:
        config, embedding, tensors = self.config, self.get_input_embeddings(), ["weight"]
        if config.quantization:
            self.lm_head = QuantizedLinear(self.lm_head.weight, self.lm_head.bias, bits_of(config, "lm_head"))
            tensors = ["packed", "per_input"]
        elif config.int8:
            self.lm_head, tensors = Stored(self.lm_head), ["packed"]
        for tensor in tensors if config.is_quantized and config.tie_word_embeddings else ():
            setattr(self.lm_head, tensor, getattr(embedding, tensor))
        name = next(name for name, module in self.named_modules() if module is embedding)
        self._tied_weights_keys = {f"lm_head.{tensor}": f"{name}.{tensor}" for tensor in tensors}
        self.all_tied_weights_keys = self.get_expanded_tied_weights_keys()

    def _unpack_format_2(self) -> None:
        super()._unpack_format_2()
        self._prepare_head()
        self.tie_weights()

    def use_quantized_layers(self) -> None:
        """Replace the matrices with empty ones, once `config.quantization` is set. `hf_mod.quantize` fills them."""
        add_quantized_layers(self.model)
        self._prepare_head()

    @deprecate_kwarg("past_key_values", "6.0.0", new_name="cache")
    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        cache: Cache | None = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        use_cache: bool | None = None,
        logits_to_keep: int | Tensor = 0,
        *,
        budget: float | None = None,
        prompt_budget: PromptBudget | None = None,
        prompt_length: int | Tensor | None = None,
        routing: str | None = None,
        output_routing: bool | None = None,
        engine: str | None = None,
        kv_dtype: str | None = None,
        trace: Trace | None = None,
        **kwargs: Any,
    ) -> MoDCausalLMOutput:
        """The usual arguments of a causal language model, and a few more.

        Args:
            budget: The budget for this call alone.
            prompt_budget: The prompt budget for this call alone.
            prompt_length: How many of a row's first tokens are its prompt, counting cached ones and no padding. A
                tensor has a length for each row. Without it, no prompt budget applies.
            routing: "causal", or "topk", which looks at later tokens. By default `eval()` is causal, and training
                follows `config.selection`.
            output_routing: Whether to return scores, decisions and FLOPs as `routing`.
            engine: The engine for this call alone.
            kv_dtype: The KV cache's dtype for this call alone. A cache in another dtype is converted.
            trace: Takes note of the pass, at almost no cost. Given to `generate`, it notes every pass.
        """
        decoder, token_types = self.model, kwargs.get("token_type_ids")
        inputs = input_ids, attention_mask, position_ids, cache, inputs_embeds
        kept = slice(-logits_to_keep, None) if isinstance(logits_to_keep, int) else logits_to_keep
        extras: Any = {"labels": labels, "routing": routing, "output_routing": output_routing, "trace": trace}
        kwargs |= {"budget": budget, "prompt_budget": prompt_budget, "prompt_length": prompt_length}
        kwargs["kv_dtype"] = kv_dtype
        static = None
        if not decoder.routes_prompt(kwargs):
            if self.config.prompt_budget not in (None, 1) and all(given is None for given in (cache, labels, budget)):
                warn_harness()
            stock = stock_pass(decoder, *inputs, use_cache, **extras | kwargs)
            if stock is not None and stock.last_hidden_state is not None:
                return MoDCausalLMOutput(
                    logits=self.head(stock.last_hidden_state[:, kept], REFERENCE), cache=stock.cache
                )
        elif cache is not None and is_static(cache) and (self.config.budget if budget is None else budget) == 1:
            if cache.get_seq_length():
                raise MoDError("A routed prompt goes into a StaticCache all at once, and only into an empty one.")
            static, cache = cache, prepare_cache(self.config, None)
            inputs = input_ids, kwargs.get("padding_mask", attention_mask), position_ids, cache, inputs_embeds
        batch = decoder.batch(*inputs, token_types, kwargs.get("generated", False))
        forward = make_pass(decoder, batch, cache, use_cache, routing=routing, **kwargs)
        some = logits_to_keep.numel() if isinstance(logits_to_keep, Tensor) else logits_to_keep
        skimming = prompt_length if skims(self.config, budget, prompt_budget) else None
        last_only, options = isinstance(logits_to_keep, int) and some == 1 and labels is None, kwargs | extras
        options |= {"engine": engine, "prompt_length": skimming, "last_only": last_only}
        if (read := question_pass(decoder, forward, **options)) is None:
            if 0 < some < batch.length and labels is None and not output_routing:
                want_only(decoder, forward, kept)
            read = run_pass(decoder, forward, **options)
        output, ran = read
        assert output.last_hidden_state is not None
        logits = self.head(output.last_hidden_state[:, kept], ran)

        loss = lm_loss = None
        routing_loss = None if output.routing_loss is None else output.routing_loss.mean()
        if labels is not None:
            targets, count = kwargs.get("shift_labels"), kwargs.get("num_items_in_batch")
            targets = next_token_labels(labels, batch) if targets is None else targets
            targets = targets.masked_fill(batch.column_order[:, batch.past :].to(targets.device) < 0, IGNORED)
            check_range("labels", targets.masked_fill(targets == IGNORED, 0), logits.shape[-1])
            counted = batch.flatten(targets != IGNORED)
            count = counted.sum().clamp(min=1) if count is None else count
            loss = lm_loss = self.loss_function(logits, None, logits.shape[-1], count, shift_labels=targets)
            if output.routing_loss is not None:
                routing_loss = (output.routing_loss * counted).sum() / count
                loss = lm_loss + routing_loss.to(lm_loss.device)
            if output.aux_loss is not None:  # a mean, so it counts for this batch's share of an accumulated step
                weight = self.config.text_config.router_aux_loss_coef * counted.sum() / count
                loss = loss + (weight * output.aux_loss).to(lm_loss.device)
        return MoDCausalLMOutput(
            loss=loss,
            logits=logits if kwargs.get("unrounded_logits") or ran is REFERENCE else decoder.rounded(logits),
            cache=output.cache if static is None else fill_static(static, output.cache, self.dtype),
            hidden_states=output.hidden_states,
            lm_loss=lm_loss,
            routing_loss=routing_loss,
            routing=output.routing,
            aux_loss=output.aux_loss,
            router_logits=output.router_logits,
        )

    def head(self, hidden: Tensor, engine: Engine | None = None) -> Tensor:
        """Logits for normalised hidden states. `engine` is the one that made them; by default, the model's choice."""
        flat = hidden if hidden.ndim == 2 else hidden.flatten(0, -2)
        engine = engine or candidate(self.model.engine, flat.device)
        logits = None if engine is None else engine.matmul(self.lm_head, flat)
        if logits is None:
            logits = project(self.lm_head, self.model.rounded(flat))
        logits = logits if flat is hidden else logits.view(*hidden.shape[:-1], logits.shape[1])
        cap = getattr(self.config.text_config, "final_logit_softcapping", None)
        return logits if cap is None else torch.tanh(logits / cap) * cap


# Saving then copies this file and its siblings beside the weights, so that a checkpoint loads without the package.
MoDModel.register_for_auto_class("AutoModel")
MoDForCausalLM.register_for_auto_class("AutoModelForCausalLM")
