"""The budgets that some passes realised, in all and on either side of a prompt's end."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch import Tensor

from hf_mod.model.report import RoutingReport


class Spending(NamedTuple):
    """As much of a report as its budgets need, to keep for many passes."""

    flops: Tensor
    dense_flops: Tensor
    prompt: Tensor
    deepening_flops: float = 0.0


def realised_budgets(reports: Sequence[RoutingReport | Spending]) -> dict[str, float | None]:
    """The prompt's tail counts with the answer. Both parts are None if no token followed a prompt budget."""

    def share(among: Callable[[RoutingReport | Spending], Tensor | slice], more: float) -> float:
        spent = more + sum(float(report.flops[among(report)].sum()) for report in reports)
        dense = sum(float(report.dense_flops[among(report)].sum()) for report in reports)
        return spent / dense if dense else 1.0  # an answer of one token has no pass of its own

    apart, deepening = any(report.prompt.any() for report in reports), sum(each.deepening_flops for each in reports)
    return {
        "realised_budget": share(lambda report: slice(None), deepening),
        "realised_prompt_budget": share(lambda report: report.prompt, deepening) if apart else None,
        "realised_answer_budget": share(lambda report: ~report.prompt, 0) if apart else None,
    }
