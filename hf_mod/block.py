"""`MixtureOfDepthsBlock`: top-k depth routing around any PyTorch module."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hf_mod.model.batch import Batch
from hf_mod.model.budgets import normal_threshold
from hf_mod.model.configuration_mod import check_share
from hf_mod.model.errors import MoDError
from hf_mod.model.losses import membership_loss
from hf_mod.model.routers import Affine, FullPrecision, full_precision
from hf_mod.model.selection import Decision, split, top_k, wants_topk

GATES = "sigmoid", "raw", "none"
LEVELS = 129  # capacities from 0 to 1 that a threshold is kept for
MOMENTUM = 0.05


class BlockRouting(NamedTuple):
    """`scores` and `decisions` are [batch, tokens]. `loss` teaches the router to agree with top-k on its own."""

    scores: Tensor
    decisions: Tensor
    loss: Tensor


class RunningThresholds(FullPrecision):
    """The score that lets each share of the tokens through, averaged over recent training as a batch norm's are."""

    values: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.values = nn.Buffer(normal_threshold(torch.linspace(0, 1, LEVELS, dtype=torch.float32)))

    @torch.no_grad()
    def note(self, scores: Tensor) -> None:
        if len(scores):
            places = torch.arange(LEVELS, device=scores.device) * (len(scores) - 1) // (LEVELS - 1)
            seen = scores.sort(descending=True).values[places].to(self.values)
            self.values.lerp_(torch.where(seen.isfinite(), seen, self.values), MOMENTUM)

    def forward(self, capacity: float) -> Tensor:
        if capacity == 1:
            return self.values.new_tensor(-torch.inf)
        below, part = divmod(capacity * (LEVELS - 1), 1)
        return self.values[int(below)].lerp(self.values[int(below) + 1], part)


class MixtureOfDepthsBlock(nn.Module):
    """Runs `block` on a share of each sequence's tokens, in their order. The others come out unchanged.

    Training takes the top k of each sequence. `eval()` is causal: a token runs if its score is above the threshold that
    let `capacity_factor` through in training. A sequence's first token always runs, ungated.

    Args:
        d_model: The width of a token.
        block: A module from `(batch, tokens, d_model)` to the same shape. It is given only the chosen tokens, and no
            padding, so it must take any number of them, and make its own causal mask if it needs one.
        capacity_factor: The share of tokens that run it. The attribute may be changed at any time.
        has_residual: True if `block(x)` is `x + f(x)`, as a transformer layer's is. False if it is `f(x)` alone.
            Either way a chosen token comes out as `x + gate * f(x)`.
        gate: The "sigmoid" of the token's score, the "raw" score, or "none".
        positions_argument: A keyword by which `block` takes the chosen tokens' true positions, `(batch, tokens)`.
    """

    def __init__(
        self,
        d_model: int,
        block: nn.Module,
        capacity_factor: float = 0.5,
        *,
        has_residual: bool = True,
        gate: str = "sigmoid",
        positions_argument: str | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(d_model, int) or d_model < 1:
            raise MoDError(f"d_model must be a whole number above 0, not {d_model!r}.")
        if not isinstance(block, nn.Module):
            raise MoDError(f"The block must be a torch.nn.Module, not a {type(block).__name__}.")
        if gate not in GATES:
            raise MoDError(f"The gate must be one of {', '.join(GATES)}, not {gate!r}.")
        check_share("capacity_factor", capacity_factor)
        self.d_model, self.block, self.capacity_factor = d_model, block, capacity_factor
        self.has_residual, self.gate, self.positions_argument = has_residual, gate, positions_argument
        self.router, self.thresholds = Affine(d_model, 1), RunningThresholds()
        nn.init.normal_(self.router.weight, std=self.router.initial_std)
        nn.init.zeros_(self.router.bias)

    def extra_repr(self) -> str:
        return f"capacity_factor={self.capacity_factor}, has_residual={self.has_residual}, gate={self.gate!r}"

    def forward(
        self,
        x: Tensor,
        *,
        attention_mask: Tensor | None = None,
        start: int = 0,
        routing: str | None = None,
        output_routing: bool = False,
        **kwargs: Any,
    ) -> Any:
        """The new tokens, in the shape of `x`. Other keywords go to the block.

        The block is called once for each number of chosen tokens, on the rows that have so many. A keyword that is a
        tensor, such as a decoder's `memory`, must have the batch as its first axis, and is cut to those rows.

        Args:
            x: `(batch, tokens, d_model)`.
            attention_mask: `(batch, start + tokens)`, with 0 for padding, which takes no capacity.
            start: How many tokens came before these, when decoding. Without it, a lone token is a first one, and runs.
            routing: "causal", or "topk", which looks at later tokens. By default, as described above.
            output_routing: Return a pair, with the `scores`, the `decisions` and the auxiliary `loss` as its second.
        """
        if x.ndim != 3 or x.shape[-1] != self.d_model or 0 in x.shape:
            raise MoDError(f"The input must be (batch, tokens, {self.d_model}) and not empty. It is {tuple(x.shape)}.")
        check_share("capacity_factor", self.capacity_factor)
        topk = wants_topk(routing, self.training)
        if start < 0 or (start and topk):
            raise MoDError(f"start={start} cannot work: it counts earlier tokens, and top-k needs whole sequences.")
        for name, value in kwargs.items():
            if isinstance(value, Tensor) and value.ndim and len(value) != len(x):
                raise MoDError(
                    f"{name} has shape {tuple(value.shape)}, and a tensor for the block needs a row for each of the "
                    f"{len(x)} sequences. The block sees only some tokens, so it must make its own masks."
                )
        batch = Batch(len(x), x.shape[1], start, attention_mask, None, x.device)
        tokens = batch.flatten(x)
        decision = self._decide(tokens, batch, topk)
        gates, output = decision.gate(self.gate, batch.first), x.flatten(0, 1)
        for index in self._rectangles(decision.keep, batch, topk):
            cells = batch.tokens.cells[index]
            rows = cells[:, 0] // batch.length
            options = {name: v[rows] if isinstance(v, Tensor) and v.ndim else v for name, v in kwargs.items()}
            options |= {self.positions_argument: batch.positions[index]} if self.positions_argument else {}
            update = self._update(tokens[index], options) * gates[index, None]
            output = output.index_add(0, cells.flatten(), update.flatten(0, 1).to(output.dtype))
        if not output_routing:
            return output.view_as(x)
        loss = membership_loss([decision], batch).sum() / max(len(tokens), 1)
        return output.view_as(x), BlockRouting(batch.unflatten(decision.score), batch.unflatten(decision.keep), loss)

    def _decide(self, tokens: Tensor, batch: Batch, topk: bool) -> Decision:
        score = self.router(F.rms_norm(tokens.to(full_precision(tokens.dtype)), (self.d_model,), eps=1e-6))[:, 0]
        # The loss aims at a fixed threshold, so that a recomputed pass gives the same one.
        margin = score - normal_threshold(torch.tensor(float(self.capacity_factor)))
        if self.training and topk:
            self.thresholds.note(score[~batch.first] if batch.padded else batch.unflatten(score)[:, 1:].flatten())
        if topk:
            return Decision(score, margin, top_k(score.detach(), batch, self.capacity_factor))
        return Decision(score, margin, (score > self.thresholds(self.capacity_factor)) | batch.first)

    def _rectangles(self, keep: Tensor, batch: Batch, topk: bool) -> list[Tensor]:
        """The chosen tokens as [rows, count], once for each count. Filling short rows could change the result."""
        chosen = split(keep, batch, self.capacity_factor if topk else None)[0]
        if not chosen.count:
            return []
        index = chosen.take(torch.arange(len(keep), device=keep.device))
        if chosen.per_row is not None:
            return [chosen.spread(index)]
        counts = batch.unflatten(keep).sum(1)[chosen.cells // batch.length]
        return [index[counts == count].view(-1, count) for count in counts.unique().tolist()]

    def _update(self, inputs: Tensor, options: dict[str, Any]) -> Tensor:
        # A block may write into its input, which is still needed to take the residual out again.
        outputs = self.block(inputs.clone() if self.has_residual else inputs, **options)
        if not isinstance(outputs, Tensor) or outputs.shape != inputs.shape:
            found = tuple(outputs.shape) if isinstance(outputs, Tensor) else f"a {type(outputs).__name__}"
            raise MoDError(
                f"The block must return one tensor of its input's shape, {tuple(inputs.shape)}, not {found}."
            )
        return outputs - inputs if self.has_residual else outputs
