"""The decoder layer, for every kind of pass. A pass brings its own routing, and back ends for matmuls and attention."""

from collections.abc import Callable, Iterable
from typing import NamedTuple, Protocol

from torch import Tensor

from hf_mod.engines.cuda.residual import ResidualStream, Update
from hf_mod.engines.cuda.sorting import Sorted
from hf_mod.engines.plan import Attention, Matrix, Mlp, Norm
from hf_mod.model.flops import Unit

QKV = tuple[Tensor, Tensor, Tensor]  # each [tokens, heads * head_dim]
Bypass = tuple[Matrix, Matrix]


class Selection(NamedTuple):
    """Which tokens run a unit. By default all do."""

    actions: Tensor | None = None  # [tokens]
    scores: Tensor | None = None  # [tokens]
    bypasses: tuple[tuple[int, Bypass], ...] = ()  # each with the action of the tokens that take it
    order: Sorted | None = None  # if the rows of `h` and `z` are sorted


class MatmulBackend(Protocol):
    """One unit's matmuls. `qkv` or `gate_up` reads the residual stream's `h`, and `output` comes last.

    By then it has also written `bypassed`. Rows of tokens that skip the unit may be missing, or hold anything.
    """

    def qkv(self, part: Attention) -> QKV: ...

    def gate_up(self, part: Mlp) -> Tensor:
        """The MLP's inner activations."""

    def output(self, x: Tensor, matrix: Matrix) -> Tensor: ...


class AttentionBackend(Protocol):
    def __call__(self, layer: int, part: Attention, qkv: QKV, selection: Selection) -> Tensor:
        """Store the keys and values in the KV cache, and attend. The result has the shape of the queries."""


def run_units(
    residual: ResidualStream,
    units: Iterable[Unit],
    select: Callable[[Unit, Norm, Update | None], Selection],
    matmuls: Callable[[ResidualStream, Selection], MatmulBackend],
    attention: AttentionBackend,
    final_norm: Norm | None,
) -> None:
    """`select` adds the last unit's update to the stream, normalises and routes, since one kernel does all three."""
    plan, update = residual.plan, None
    for unit in units:
        part = plan.attention[unit.layer] if unit.attends else plan.mlp[unit.layer]
        selection = select(unit, part.norm, update)
        matmul = matmuls(residual, selection)
        if isinstance(part, Attention):
            values = matmul.output(attention(unit.layer, part, matmul.qkv(part), selection), part.output)
        else:
            values = matmul.output(matmul.gate_up(part), part.down)
        actions, scores, bypasses, order = selection
        bypassed, ranks = residual.bypassed if bypasses else None, None if order is None else order.ranks
        update = Update(values, part.after, actions, scores, bypassed, ranks)
    residual.advance(update, final_norm)
