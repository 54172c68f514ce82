"""This rank's part of the routed decoder, on vLLM's flat batch."""

from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from vllm.compilation.decorators import support_torch_compile
from vllm.config import VllmConfig
from vllm.distributed import get_pp_group, get_tp_group
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding
from vllm.model_executor.models.utils import extract_layer_index, make_layers
from vllm.sequence import IntermediateTensors

from hf_mod.model.flops import Unit
from hf_mod.model.modeling_mod import MoDModel
from hf_mod.model.question_router import Estimator
from hf_mod.model.routers import Route
from hf_mod.model.selection import Decision
from hf_mod.vllm.coverage import windows
from hf_mod.vllm.layer import Angles, Layer, materialised

STREAM = "hidden_states"  # what one stage of a pipeline hands to the next
NO_ROUTER = -torch.inf  # the threshold of a token that runs a unit as the dense model does


class Skipping(NamedTuple):
    """For a pass outside a graph: the units with a router for any of its tokens, and which tokens are a prompt's."""

    units: set[Unit]
    prompt_units: set[Unit]
    in_prompt: Tensor


@support_torch_compile(dynamic_arg_dims={"input_ids": 0, "positions": 0, "intermediate_tensors": 0, "thresholds": 0})
class Backbone(nn.Module):
    """`reference` is the PyTorch reference on the meta device. Its norms and routers get weights here, and are shared
    with it, so that it can name each of a checkpoint's tensors, and work out thresholds."""

    reference: Any
    routes: Any
    prompt_routes: Any

    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        super().__init__()
        config, longest = vllm_config.model_config.hf_config, vllm_config.model_config.max_model_len
        stage, by_layer = get_pp_group(), windows(config, longest)
        config.text_config.dtype = vllm_config.model_config.dtype  # or the stock norms would have the checkpoint's
        with torch.device("meta"):
            vars(self)["reference"] = reference = MoDModel(config)  # it is no submodule
        family, stock, adapters = reference.family, reference.backbone, reference.layer_adapters()
        self.is_first, self.is_last, self.gate = stage.is_first_rank, stage.is_last_rank, config.gate
        self.normalise = adapters[0].normalise

        def layer(prefix: str) -> Layer:
            index = extract_layer_index(prefix)
            return Layer(adapters[index], by_layer[index], vllm_config.cache_config, prefix)

        self.start_layer, self.end_layer, self.layers = make_layers(len(adapters), layer, f"{prefix}.layers")
        self.embed_tokens = self.embed_positions = None
        if self.is_first or (self.is_last and config.tie_word_embeddings):
            self.embed_tokens = VocabParallelEmbedding(config.vocab_size, config.hidden_size)
        self.embed_scale = getattr(reference.get_input_embeddings(), "scalar_embed_scale", 1.0)  # Gemma's
        if self.is_first and family.learned_positions:
            self.embed_positions = materialised(getattr(stock, family.learned_positions))
        self.norm = materialised(getattr(stock, family.final_norm)) if self.is_last else None
        self.rotary_kinds: list[str | None] = []
        if not family.learned_positions:
            stock.rotary_emb = type(stock.rotary_emb)(config.text_config)
            tables = reference.angles(torch.empty(0), torch.arange(longest))
            self.rotary_kinds = list(tables)
            self.rotary = nn.Buffer(torch.stack([torch.stack(own, 1) for own in tables.values()]), persistent=False)
        self._add_routing(reference)

    def _add_routing(self, reference: MoDModel) -> None:
        routed, own = reference.costs.units, range(self.start_layer, self.end_layer)
        self.units = [unit for unit in reference.units(routed) if unit.layer in own]
        self.columns = {unit.name: column for column, unit in enumerate(routed)}
        self.routes, self.prompt_routes = (
            nn.ModuleDict({unit.name: materialised(routes[unit.name]) for unit in self.units if unit.name in routes})
            for routes in (reference.routes if reference.config.is_calibrated else {}, reference.prompt_routes)
        )
        self.tables = nn.ModuleList(map(materialised, filter(None, (reference.budget_table, reference.prompt_table))))
        self.tables.apply(reference._init_weights)
        self.question_router = None
        if reference.question_router is not None and self.is_first and self.is_last:
            shape = replace(reference.costs.shape, kv_heads=self.layers[0].attn.num_kv_heads)
            reference.question_router.estimator = Estimator(len(reference.question_router.estimator.weight), shape)
            self.question_router = materialised(reference.question_router)

    def embed(self, input_ids: Tensor, positions: Tensor | None = None) -> Tensor:
        assert self.embed_tokens is not None
        x = self.embed_tokens(input_ids)
        x = x if self.embed_scale == 1 else x * x.new_full((), self.embed_scale)
        return x if self.embed_positions is None or positions is None else x + self.embed_positions(positions)

    def angles(self, positions: Tensor) -> Angles:
        return {kind: self.rotary[index][positions] for index, kind in enumerate(self.rotary_kinds)}

    def forward(
        self,
        input_ids: Tensor | None,
        positions: Tensor,
        intermediate_tensors: IntermediateTensors | None,
        thresholds: Tensor | None,
    ) -> Tensor | IntermediateTensors:
        """The pass that vLLM compiles and captures. Its shapes cannot depend on the routers."""
        return self.decode(input_ids, positions, intermediate_tensors, thresholds, None)

    def decode(
        self,
        input_ids: Tensor | None,
        positions: Tensor,
        intermediate_tensors: IntermediateTensors | None,
        thresholds: Tensor | None,
        skipping: Skipping | None,
    ) -> Tensor | IntermediateTensors:
        """`thresholds` is [tokens, routed units], or None for a checkpoint that routes no tokens."""
        if self.is_first:
            assert input_ids is not None
            x = self.embed(input_ids, positions)
        else:
            assert intermediate_tensors is not None
            x = intermediate_tensors[STREAM]
        angles, first = self.angles(positions), positions == 0
        for unit in self.units:
            update = partial(self.layers[unit.layer].update, unit.kind, x, angles)
            if thresholds is not None and skipping is None and unit.name in self.routes:
                x = self._masked(unit, x, update, thresholds[:, self.columns[unit.name]], first)
            elif thresholds is not None and skipping and (unit in skipping.units or unit in skipping.prompt_units):
                x = self._gathered(unit, x, update, thresholds[:, self.columns[unit.name]], first, skipping)
            else:
                x = x + update()
        return IntermediateTensors({STREAM: x}) if self.norm is None else self.norm(x)

    def _masked(self, unit: Unit, x: Tensor, update: partial, threshold: Tensor, first: Tensor) -> Tensor:
        """The unit and its bypass both run for all tokens, and each takes one of the two."""
        z, route = self.normalise(x), self.routes[unit.name]
        decision = _decide(route, z, threshold, first)
        skipped = 0.0 if route.bypass is None else route.bypass(z).to(x.dtype)
        return x + torch.where(decision.keep[:, None], self._gated(update(), decision, threshold, first), skipped)

    def _gathered(
        self, unit: Unit, x: Tensor, update: partial, threshold: Tensor, first: Tensor, skipping: Skipping
    ) -> Tensor:
        """The unit runs on the chosen tokens alone, and a bypass on the others."""
        z, groups = self.normalise(x), []
        if unit in skipping.units:
            groups.append((self.routes[unit.name], ~skipping.in_prompt))
        if unit in skipping.prompt_units:
            groups.append((self.prompt_routes[unit.name], skipping.in_prompt))
        decisions = [_decide(route, z, threshold.where(tokens, NO_ROUTER), first) for route, tokens in groups]
        keep = get_tp_group().broadcast((decisions[0].keep & decisions[-1].keep).byte()).bool()  # ranks must agree
        chosen = keep.nonzero()[:, 0]
        x = x.index_add(0, chosen, self._gated(update(chosen), decisions[0], threshold, first, chosen))
        for route, tokens in groups:
            if route.bypass is not None:
                skipped = (tokens & ~keep).nonzero()[:, 0]
                x.index_add_(0, skipped, route.bypass(z[skipped]).to(x.dtype))
        return x

    def _gated(
        self, update: Tensor, decision: Decision, threshold: Tensor, first: Tensor, chosen: Tensor | None = None
    ) -> Tensor:
        if self.gate == "none":
            return update
        gate = decision.gate(self.gate, first | (threshold == NO_ROUTER))
        return (update * (gate if chosen is None else gate[chosen])[:, None]).to(update.dtype)


def _decide(route: Route, z: Tensor, threshold: Tensor, first: Tensor) -> Decision:
    score = route.router(z)[:, 0]
    margin = (score if route.predictor is None else route.predictor(z)[:, 0]) - threshold
    return Decision(score, margin, (margin > 0) | first)
