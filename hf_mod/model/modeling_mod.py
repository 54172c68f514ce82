"""`MoDModel` and `MoDForCausalLM`: a stock backbone, run unit by unit behind routers."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoModel, Cache, PreTrainedModel
from transformers import initialization as init
from transformers.utils import can_return_tuple
from transformers.utils.deprecation import deprecate_kwarg

from .batch import Batch
from .budgets import BudgetTable, Setting, even_capacities, normal_threshold
from .cache import prepare_cache
from .configuration_mod import MoDConfig
from .errors import MoDError
from .experts import warn_if_unadapted
from .families import family_named
from .flops import Costs, Unit
from .generation import RoutedGenerationMixin
from .holding import Hold
from .losses import IGNORED, balancing_loss, budget_loss, insist_on, membership_loss, next_token_labels
from .outputs import MoDCausalLMOutput, MoDModelOutput
from .products import call, project
from .pushing import PushingMixin
from .report import RoutingReport, make_report
from .routers import Affine, Route
from .selection import Decision
from .step import forget, lean_step
from .stock import StockLayer
from .units import Stage


class MoDPreTrainedModel(PreTrainedModel):
    config: MoDConfig
    base_model_prefix = "model"
    supports_gradient_checkpointing = True
    _supports_sdpa = True
    _no_split_modules = ["Route"]
    _skip_keys_device_placement = ["cache"]
    _keep_in_fp32_modules_strict = ["routes", "budget_table"]

    @classmethod
    def from_pretrained(cls, *args: Any, use_kernels: bool | None = False, **kwargs: Any) -> Any:
        """Hub kernels are off unless asked for. A routed pass has its own RoPE and norms, and would not use them."""
        loaded = super().from_pretrained(*args, use_kernels=use_kernels, **kwargs)
        # A mapped file leaves small tensors unaligned, and some kernels then round differently than before the save.
        for module in (loaded[0] if isinstance(loaded, tuple) else loaded).modules():
            for parameter in module.parameters() if isinstance(module, Affine) else ():
                parameter.data = parameter.data.clone()
        return loaded

    @classmethod
    def _can_set_experts_implementation(cls) -> bool:
        return True  # the backbone decides

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "peft_config":  # PEFT sets it once its layers are in place
            warn_if_unadapted(self, value)

    @torch.no_grad()
    def _init_weights(self, module: nn.Module) -> None:
        if isinstance(module, Affine):
            init.normal_(module.weight, std=module.initial_std)
            init.zeros_(module.bias)
        elif isinstance(module, BudgetTable):
            capacities = even_capacities(self.config)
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

    def set_capacity(self, capacity: float | Sequence[float]) -> None:
        """Let this share of the tokens through each router of a top-k model, from now on and in place of any budget.

        A sequence has one share for each of `config.routed_layers`.
        """
        self.config.set_capacity(capacity)


class MoDModel(MoDPreTrainedModel):
    """The routed decoder, without a head."""

    def __init__(self, config: MoDConfig) -> None:
        config.check()
        super().__init__(config)
        self.backbone = AutoModel.from_config(config.text_config)
        self.routes: Any = nn.ModuleDict({unit.name: Route(config, unit) for unit in config.routed_units()})
        self.budget_table = BudgetTable(config)
        self.family = family_named(config.text_config.model_type)
        self.costs = Costs(config)
        self.gradient_checkpointing = False
        self.post_init()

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
        x, batch = self._enter(input_ids, inputs_embeds, attention_mask, position_ids, cache, kwargs)
        output = self._decode(x, batch, cache, **kwargs)
        if output.routing_loss is not None:
            output.routing_loss = output.routing_loss.mean()
            if self.config.routing_loss_weight:  # trainers that bring their own head call this, and know of no loss
                insist_on(output.routing_loss, output.last_hidden_state)
        return output

    def _enter(
        self,
        input_ids: Tensor | None,
        embeds: Tensor | None,
        mask: Tensor | None,
        positions: Tensor | None,
        cache: Cache | None,
        kwargs: dict[str, Any],
    ) -> tuple[Tensor, Batch]:
        """The residual stream at the first layer, [tokens, width], and where those tokens stand."""
        if (input_ids is None) == (embeds is None):
            raise MoDError("Pass either input_ids or inputs_embeds.")
        embeds = self.get_input_embeddings()(input_ids) if embeds is None else embeds
        if embeds.ndim != 3 or 0 in embeds.shape:
            raise MoDError(f"The input must be [sequences, tokens] and not empty. It is {list(embeds.shape[:-1])}.")
        past = 0 if cache is None else prepare_cache(self.config, cache).get_seq_length()
        batch = Batch(embeds.shape[0], embeds.shape[1], past, mask, positions, embeds.device)
        if self.config.random_routing and input_ids is not None:
            batch.ids = batch.flatten(input_ids).to(embeds.device)
        x, family, backbone = batch.flatten(embeds), self.family, self.backbone
        if family.learned_positions:
            limit = self.config.text_config.max_position_embeddings
            if past + batch.length > limit and int(batch.positions.max()) >= limit:
                raise MoDError(f"The text is longer than the {limit} tokens that this model has positions for.")
            x = x + getattr(backbone, family.learned_positions)(batch.positions).to(x.device)
            if (token_types := kwargs.get("token_type_ids")) is not None:
                x = x + self.get_input_embeddings()(batch.flatten(token_types))
        elif len(x):  # a chunk of a prompt can be all padding
            for kind in sorted(set(backbone.config.layer_types)) if family.rotary_per_layer_type else [None]:
                cos, sin = backbone.rotary_emb(x, batch.positions[None], *([kind] if kind else []))
                first, second = sin[0, :, None].to(x.device).chunk(2, -1)
                batch.rotary[kind] = cos[0, :, None].to(x.device), torch.cat([-first, second], -1)
        return getattr(backbone, family.embedding_dropout)(x) if family.embedding_dropout else x, batch

    def _leave(self, x: Tensor, batch: Batch) -> Tensor:
        return batch.unflatten(call(getattr(self.backbone, self.family.final_norm), x))

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        forget(self)
        return super()._apply(*args, **kwargs)

    def _layers(self) -> list[StockLayer]:
        modules = getattr(self.backbone, self.family.layers)
        return [StockLayer(module, index, self.family, self.costs.shape) for index, module in enumerate(modules)]

    def _settings(self, budget: float | None, topk: bool = False) -> dict[Unit, Setting]:
        """The units that are routed at this budget."""
        if budget == 1:
            return {}
        pairs = zip(self.costs.units, self.budget_table(self.config, budget, topk), strict=True)
        return {unit: setting for unit, setting in pairs if setting is not None}

    def _units(self, routed: Any) -> Iterator[Unit]:
        """Every unit in turn. A block that is not among the `routed` runs as its two halves."""
        for index in range(len(self.costs.shape.windows)):
            second = "experts" if (index, "experts") in routed else "mlp"
            kinds = ("block",) if (index, "block") in routed else ("attention", second)
            yield from (Unit(index, kind) for kind in kinds)

    def _decode(
        self,
        x: Tensor,
        batch: Batch,
        cache: Cache | None,
        use_cache: bool | None = None,
        budget: float | None = None,
        routing: str | None = None,
        output_routing: bool | None = None,
        output_hidden_states: bool | None = None,
        output_attentions: bool | None = None,
        output_router_logits: bool | None = None,
        **unused: Any,
    ) -> MoDModelOutput:
        """The layers and the last norm. `routing_loss` comes back per token."""
        config = self.config
        if output_attentions:
            raise MoDError("A routed model has no full attention maps. Use output_routing=True to see what ran.")
        if routing not in (None, "causal", "topk"):
            raise MoDError(f'routing must be "causal" or "topk", not {routing!r}.')
        if routing == "topk" and cache is not None:
            raise MoDError("Top-k routing looks at later tokens, so it cannot decode with a cache.")
        if routing == "topk" and config.units == ["experts"]:
            raise MoDError("With no-op experts each token picks for itself, so there is no top-k over a sequence.")
        budget = config.budget if budget is None else budget
        config.check_budget(budget)
        learning = self.training and cache is None
        topk = routing == "topk" or (routing is None and learning and config.selection == "topk")
        masked = learning and not topk and config.selection == "threshold"
        if cache is None and not (learning or topk) and (config.use_cache if use_cache is None else use_cache):
            cache = prepare_cache(config, None)

        settings = self._settings(budget, topk)
        hold = None
        if config.hold_budget and settings and not (learning or topk):
            hold = Hold(self.costs, settings, config.target_budget(budget), batch, cache)
        wants_states = config.output_hidden_states if output_hidden_states is None else output_hidden_states
        states: list[Tensor] | None = [] if wants_states else None
        if output_router_logits is None:
            output_router_logits = getattr(config.text_config, "output_router_logits", False)
        if (
            states is None
            and not (output_routing or output_router_logits)
            and (step := lean_step(self, x, batch)) is not None
        ):
            x = step(x, batch, cache, self._units(settings), settings, hold)
            return MoDModelOutput(self._leave(x, batch), cache)

        layers, in_place = self._layers(), states is None and not torch.is_grad_enabled()
        x = x.clone() if in_place else x  # it may be the caller's inputs_embeds
        decisions: dict[Unit, Decision] = {}
        router_logits: list[Tensor] | None = [] if learning or output_router_logits else None
        for unit in self._units(settings):
            if states is not None and unit.attends:
                states.append(batch.unflatten(x))
            store = None if cache is None else cache.layers[unit.layer]
            rule = None if hold is None else partial(hold.keep, unit)
            stage = Stage(config, layers[unit.layer], unit.kind, batch, store, in_place, rule, router_logits)
            run = partial(self._run, stage, unit, settings.get(unit), masked, topk)
            replay = self.gradient_checkpointing and learning and torch.is_grad_enabled()
            replay = replay and stage.layer.module.gradient_checkpointing  # off in some layers with every_n_layers
            x, logits, *decision = self._gradient_checkpointing_func(run, x) if replay else run(x)
            if logits is not None and router_logits is not None:
                router_logits.append(logits)
            if decision:
                decisions[unit] = Decision(*decision)
        if hold is not None:
            hold.close()
        hidden = self._leave(x, batch)

        report = make_report(self.costs, layers, batch, decisions, cache) if output_routing or masked else None
        return MoDModelOutput(
            last_hidden_state=hidden,
            cache=cache,
            hidden_states=None if states is None else (*states, hidden),
            routing_loss=self._routing_loss(batch, decisions, report, budget, topk) if learning else None,
            routing=report if output_routing else None,
            aux_loss=balancing_loss(self.backbone, router_logits) if router_logits else None,
            router_logits=tuple(router_logits) if router_logits and output_router_logits else None,
        )

    def _run(self, stage: Stage, unit: Unit, setting: Setting | None, masked: bool, topk: bool, x: Tensor) -> Any:
        """The new stream, the experts' logits or None, and any decision: flat, as gradient checkpointing needs."""
        stage = stage if stage.router_logits is None else replace(stage, router_logits=[])
        decision: tuple[Tensor, ...] = ()
        if setting is None:
            x = stage.dense(x)
        else:
            x, decision = stage.routed(x, self.routes[unit.name], setting, topk, masked)
        return x, stage.router_logits[0] if stage.router_logits else None, *decision

    def _routing_loss(
        self, batch: Batch, decisions: dict[Unit, Decision], report: RoutingReport | None, budget: Any, topk: bool
    ) -> Tensor:
        taught = decisions
        if decisions and topk and not self.config.random_routing:
            loss = membership_loss(decisions.values(), batch)
        elif decisions and report is not None and self.config.selection == "threshold":
            loss = budget_loss(report, batch, budget).float()
        else:
            loss, taught = torch.zeros_like(batch.order, dtype=torch.float32), {}
        # DDP waits for a gradient from every parameter, also from a unit that is dense at this budget.
        idle = (self.routes[unit.name] for unit in self.costs.units if unit not in taught)
        nothing = sum(0 * p.flatten()[0].to(loss.device) for r in idle for p in r.parameters() if p.requires_grad)
        return self.config.routing_loss_weight * loss + nothing


class MoDForCausalLM(PushingMixin, MoDPreTrainedModel, RoutedGenerationMixin):
    """The routed decoder with its language-model head."""

    _tied_weights_keys = {"lm_head.weight": "model.backbone.embed_tokens.weight"}

    def __init__(self, config: MoDConfig) -> None:
        super().__init__(config)
        self.model = MoDModel(config)
        self.lm_head = nn.Linear(config.text_config.hidden_size, config.text_config.vocab_size, bias=False)
        embedding = self.model.get_input_embeddings()
        name = next(name for name, module in self.named_modules() if module is embedding)
        self._tied_weights_keys = {"lm_head.weight": f"{name}.weight"}
        self.post_init()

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
        routing: str | None = None,
        output_routing: bool | None = None,
        **kwargs: Any,
    ) -> MoDCausalLMOutput:
        """The usual arguments of a causal language model, and three more.

        Args:
            budget: The budget for this call alone.
            routing: "causal", or "topk", which looks at later tokens. By default `eval()` is causal, and training
                follows `config.selection`.
            output_routing: Whether to return scores, decisions and FLOPs as `routing`.
        """
        x, batch = self.model._enter(input_ids, inputs_embeds, attention_mask, position_ids, cache, kwargs)
        output = self.model._decode(x, batch, cache, use_cache, budget, routing, output_routing, **kwargs)
        assert output.last_hidden_state is not None
        kept = slice(-logits_to_keep, None) if isinstance(logits_to_keep, int) else logits_to_keep
        logits = self._logits(output.last_hidden_state[:, kept])

        loss = lm_loss = None
        routing_loss = None if output.routing_loss is None else output.routing_loss.mean()
        if labels is not None:
            targets, count = kwargs.get("shift_labels"), kwargs.get("num_items_in_batch")
            targets = next_token_labels(labels, batch) if targets is None else targets
            targets = targets.masked_fill(batch.column_order[:, batch.past :].to(targets.device) < 0, IGNORED)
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
            logits=logits,
            cache=output.cache,
            hidden_states=output.hidden_states,
            lm_loss=lm_loss,
            routing_loss=routing_loss,
            routing=output.routing,
            aux_loss=output.aux_loss,
            router_logits=output.router_logits,
        )

    def _logits(self, hidden: Tensor) -> Tensor:
        logits = project(self.lm_head, hidden.flatten(0, -2)).unflatten(0, hidden.shape[:-1])
        cap = getattr(self.config.text_config, "final_logit_softcapping", None)
        return logits if cap is None else torch.tanh(logits / cap) * cap


# Saving then copies this file and its siblings beside the weights, so that a checkpoint loads without the package.
MoDModel.register_for_auto_class("AutoModel")
MoDForCausalLM.register_for_auto_class("AutoModelForCausalLM")
