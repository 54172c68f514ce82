"""How well a top-k model's causal routing predicts top-k."""

from collections import Counter
from typing import Any

from hf_mod.model.modeling_mod import MoDForCausalLM
from hf_mod.model.report import RoutingReport


class Agreement:
    """Counts over all routed units. A first token has no choice to predict, so only the capacities include it."""

    def __init__(self, model: MoDForCausalLM) -> None:
        self.method = "random" if model.config.random_routing else model.config.causal
        self.counts: Counter[str] = Counter()

    def add(self, causal: RoutingReport, topk: RoutingReport) -> None:
        """The two passes over one document. Each follows its own routes, so an early mistake counts later too.

        Only "same_input_accuracy" reads the predictions in the top-k pass. That flatters them: a later router can
        copy an earlier top-k choice, which has seen the whole sequence.
        """
        chosen, predicted = topk.decisions[..., 1:], causal.decisions[..., 1:]
        self.counts.update(
            places=topk.decisions.numel(),
            ran=int(causal.decisions.sum()),
            ran_in_topk=int(topk.decisions.sum()),
            choices=chosen.numel(),
            chosen=int(chosen.sum()),
            predicted=int(predicted.sum()),
            both=int((chosen & predicted).sum()),
            right=int((chosen == predicted).sum()),
            right_on_same_input=int((chosen == (topk.margins[..., 1:] > 0)).sum()),
        )

    def figures(self, causal_loss: float, topk_loss: float) -> dict[str, Any]:
        """A share of nothing, such as the precision of a router that lets no token through, is None."""
        n = self.counts
        shares = {
            "accuracy": (n["right"], n["choices"]),
            "always_skip_accuracy": (n["choices"] - n["chosen"], n["choices"]),
            "precision": (n["both"], n["predicted"]),
            "recall": (n["both"], n["chosen"]),
            "f1": (2 * n["both"], n["predicted"] + n["chosen"]),
            "same_input_accuracy": (n["right_on_same_input"], n["choices"]),
            "capacity": (n["ran_in_topk"], n["places"]),
            "realised_capacity": (n["ran"], n["places"]),
            "loss_cost": (causal_loss - topk_loss, topk_loss),
        }
        figures = {name: part / whole if whole else None for name, (part, whole) in shares.items()}
        return {"method": self.method, **figures, "causal_loss": causal_loss, "non_causal_topk_loss": topk_loss}
