"""The dense model's own samples, many at a time."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from hf_mod.model.modeling_mod import MoDForCausalLM
from hf_mod.terminal.progress import progress

TEMPERATURE = 0.85
LONGEST_REPEAT = 6  # tokens; a passage never says more than this twice, so it cannot loop
RECENT, FREE_USES, PENALTY = 32, 2, 0.5  # each further use of a token among the recent ones lowers its logit
BARRED = 1e30
CACHED_AT_ONCE = 16_384  # tokens, padding included


class Opening(NamedTuple):
    ids: list[int]
    limit: int  # of new tokens
    may_end: bool = False  # at a special token, as an answer does; otherwise it draws none


def draw(probabilities: Tensor, generator: torch.Generator) -> Tensor:
    """One index for each row, [rows, 1]. Much faster than `multinomial`, which draws a number for every entry."""
    draws = torch.rand(len(probabilities), 1, generator=generator).to(probabilities.device)
    return torch.searchsorted(probabilities.cumsum(-1), draws).clamp(max=probabilities.shape[-1] - 1)


class _Passage:
    def __init__(self, opening: Opening, special: Collection[int]) -> None:
        self.opening, self.special = opening, special
        self.ids: list[int] = []
        self.followers: dict[tuple[int, ...], list[int]] = {}

    def penalties(self) -> dict[int, float]:
        """What to take off the logits of some tokens."""
        uses = Counter(self.ids[-RECENT:])
        barred = [*self.followers.get(tuple(self.ids[-LONGEST_REPEAT:]), [])]
        barred += [] if self.opening.may_end and self.ids else self.special
        worn = {token: PENALTY * (count - FREE_USES) for token, count in uses.items() if count > FREE_USES}
        return worn | dict.fromkeys(barred, BARRED)

    def add(self, token: int) -> bool:
        """Returns whether the passage goes on."""
        self.followers.setdefault(tuple(self.ids[-LONGEST_REPEAT:]), []).append(token)
        self.ids.append(token)
        return len(self.ids) < self.opening.limit and not (self.opening.may_end and token in self.special)


@torch.no_grad()
def continuations(
    model: MoDForCausalLM,
    openings: Sequence[Opening],
    seed: int,
    special: Collection[int] = (),
    vocabulary: int | None = None,
) -> list[list[int]]:
    """The new tokens of each opening, all below `vocabulary`."""
    generator = torch.Generator().manual_seed(seed)
    passages = [_Passage(opening, special) for opening in openings]
    groups = list(_groups(passages))
    steps = sum(max(passage.opening.limit for passage in group) for group in groups)
    with progress("Sampling text", steps, bool(steps)) as advance:
        for group in groups:
            _write(model, group, vocabulary, generator, advance)
    return [passage.ids for passage in passages]


def _groups(passages: list[_Passage]) -> Iterator[list[_Passage]]:
    """Batches that are as wide as memory allows, of openings of about one length."""
    group: list[_Passage] = []
    limit = 0
    for passage in sorted(passages, key=lambda passage: len(passage.opening.ids)):
        limit = max(limit, passage.opening.limit)
        if group and (len(group) + 1) * (len(passage.opening.ids) + limit) > CACHED_AT_ONCE:
            yield group
            group, limit = [], passage.opening.limit
        group.append(passage)
    if group:
        yield group


def _write(
    model: MoDForCausalLM,
    group: list[_Passage],
    vocabulary: int | None,
    generator: torch.Generator,
    advance: Callable[[], None],
) -> None:
    """The openings are padded on the left. A passage that has ended leaves the batch."""
    width, device = max(len(passage.opening.ids) for passage in group), model.device
    padded = torch.tensor([[-1] * (width - len(each.opening.ids)) + each.opening.ids for each in group], device=device)
    ids, mask, cache = padded.clamp(min=0), (padded >= 0).long(), None
    for _ in range(max(passage.opening.limit for passage in group)):
        advance()
        if not group:
            continue
        positions = (mask.cumsum(1) - 1).clamp(min=0)[:, -ids.shape[1] :]
        output = model(ids, mask, positions, cache, use_cache=True, logits_to_keep=1, budget=1.0)
        logits, cache = output.logits[:, -1, :vocabulary].float() / TEMPERATURE, output.cache
        cells = {(row, token): cost for row, each in enumerate(group) for token, cost in each.penalties().items()}
        places = torch.tensor(list(cells), dtype=torch.long).view(-1, 2).unbind(1)
        logits[places] -= logits.new_tensor(list(cells.values()))
        ids = draw(logits.softmax(-1), generator).to(device)
        mask = torch.cat([mask, torch.ones_like(ids)], 1)
        going = [row for row, token in enumerate(ids[:, 0].tolist()) if group[row].add(token)]
        if 0 < len(going) < len(group):
            cache.batch_select_indices(torch.tensor(going, device=device))
            ids, mask = ids[going], mask[going]
        group = [group[row] for row in going]
