"""Question routing for one prompt: skim it, let its tail say what matters, and give only that the full depth."""

import copy
import math
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from .cached_text import CachedText
from .configuration_mod import MoDConfig
from .decoder import Decoder
from .flops import Unit
from .question_router import CHUNK

OPENING = 4 * CHUNK  # tokens that always run exactly: the attention sink, and a system prompt, which may be no longer
BEFORE_TAIL = 2  # chunks that are deepened whatever their score, since a long question starts in them
# An answer may be quoting wherever its last tokens, up to so many, stand in the prompt, if that is in so few places.
LONGEST_MATCH, MOST_PLACES = 8, 2
AHEAD = 3  # tokens after such a place, which are deepened with it
PIECE = 512  # tokens at full depth, or as much work, between two chances for other requests to run


def _piece(text: CachedText) -> int:
    """A GPU would finish a CPU's piece sooner than the host can launch it."""
    return 4 * PIECE if text.decoder.question_router.gate.radius.is_cuda else PIECE


def first_turn(config: MoDConfig, prompt: Sequence[int]) -> int:
    """The length of a chat's first turn, if another follows. That is usually a system prompt."""
    return prompt.index(config.end_of_turn) + 1 if prompt.count(config.end_of_turn) > 1 else 0


def first_turn_state(text: CachedText, length: int) -> Tensor:
    """[width]: the mean of its normalised states after the skim, but for the attention sink's."""
    states = text.run(text.span(0, length), range(text.decoder.config.skim_layers), apart=True)
    return text.layers[0].normalise(states[min(1, length - 1) :]).mean(0)


def may_be_skimmed(config: MoDConfig, prompt: Sequence[int], start: int = 0) -> bool:
    """Whether enough of a prompt is left after `start` cached tokens, and all of its first turn would run exactly."""
    return len(prompt) - start >= config.shortest_skim and first_turn(config, prompt) <= OPENING


def quoted_at(prompt: np.ndarray, answer: Sequence[int]) -> np.ndarray:
    """The few places in the prompt from which the answer may go on quoting: those after its longest match."""
    places = np.flatnonzero(prompt[:-1] == answer[-1]) + 1 if answer else np.empty(0, int)
    for back, token in enumerate(reversed(answer[-LONGEST_MATCH:-1]), 2):
        longer = places[(places >= back) & (prompt[np.maximum(places - back, 0)] == token)]
        if not len(longer):
            break
        places = longer
    return places if len(places) <= MOST_PLACES else places[:0]


class Reading:
    """The first `start` of a `prompt`'s `length` tokens are cached. Those from `first` to `tail` may be skimmed.

    Attributes:
        states: [length - start, width]: the stream after the skim, from which a token is deepened.
        gated: Whether the gate was asked.
        refusal: Why it then sent the whole prompt to full depth, if it did.
        skimmed: For each chunk of the prompt, whether its upper layers hold estimates.
        demanded: For each chunk, whether the answer has had it deepened.
        exact: How many of the text's first tokens have the dense model's keys and values by now.
        flops: What each of the prompt's tokens has cost so far.
        hidden: [1, width]: the last token's state before the final norm, once the prompt is read.
    """

    def __init__(self, decoder: Decoder, start: int, prompt: Sequence[int]) -> None:
        config, length = decoder.config, len(prompt)
        self.decoder, self.prompt, self.start, self.length, self.exact = decoder, np.array(prompt), start, length, start
        self.first = min(length - 1, -(-max(OPENING, start) // CHUNK) * CHUNK)
        self.tail = max(self.first, (length - config.prompt_tail) // CHUNK * CHUNK)
        self.lower, self.upper = range(config.skim_layers), range(config.skim_layers, config.num_hidden_layers)
        self.skimmed, self.demanded = np.zeros((2, -(-length // CHUNK)), bool)
        self.flops = np.zeros(length)
        self.gated, self.refusal = False, ""
        self.states: Tensor
        self.hidden: Tensor

    def __copy__(self) -> "Reading":
        """For a beam, which goes on to read what it will."""
        twin = object.__new__(Reading)
        vars(twin).update({name: copy.copy(v) if isinstance(v, np.ndarray) else v for name, v in vars(self).items()})
        return twin

    def __deepcopy__(self, memo: dict) -> "Reading":
        """A copy of a KV cache must not copy the model. The tensors are never written to."""
        return copy.copy(self)

    @property
    def is_open(self) -> bool:
        """Whether the text holds more than its `exact` tokens, which then depend on the question."""
        return self.exact < self.length

    def read(self, text: CachedText, may_skim: bool = True) -> Iterator[None]:
        """Bring the prompt to where its answer can start. It yields between pieces of the work."""
        if not (may_skim and self.tail > self.first):
            for columns in text.span(self.start, self.length).split(_piece(text)):
                self.hidden = self._run(text, columns, range(self.upper.stop), wanted=1)[-1:]
            self.exact = self.length
            return
        yield from self.skim(text, self.start)
        self.gated, self.refusal = True, "the gate found a rule in its system prompt" if self._has_rule(text) else ""
        if not self.refusal:
            self.refusal = self._why_unsafe(scouted := self.scout(text, self.first))
        if self.refusal:
            for columns in text.span(self.first, self.length).split(_piece(text)):
                yield
                self._deepen(text, columns)
                self.exact = int(columns[-1]) + 1
            del self.states
            return
        yield
        self._estimate(text, self.first, range(self.decoder.config.gate_layer, self.upper.stop))
        self.skimmed[self.first // CHUNK : self.tail // CHUNK] = True
        chosen = self.route(self.decoder.question_router.router(*self.router_inputs(text, scouted)))
        self.flops[self.first : self.tail] += 2 * scouted.numel()
        columns = torch.cat([self._take(text, chosen), text.span(self.tail, self.length)])
        for piece in columns.tensor_split(math.ceil(len(columns) / _piece(text))):
            yield
            self._deepen(text, piece)

    def skim(self, text: CachedText, known: int) -> Iterator[None]:
        """The lower layers for the tokens from `known` on, and the upper ones for those before `first`."""
        states = [self.states[: known - self.start]] if known > self.start else []
        for columns in text.span(known, self.length).split(_piece(text) * (self.upper.stop // self.lower.stop)):
            states.append(self._run(text, columns, self.lower))
            yield
        self.states = torch.cat(states)
        if known < self.first:
            self._deepen(text, text.span(known, self.first))
        self.exact = self.first

    def scout(self, text: CachedText, known: int) -> Tensor:
        """The tail's normalised state at the gate. It runs over estimates, made here for tokens from `known` on."""
        layers = range(self.upper.start, self.decoder.config.gate_layer)
        self._estimate(text, known, layers)
        x = self._run(text, text.span(self.tail, self.length), layers, self._states(self.tail))
        return text.layers[0].normalise(x)

    def router_inputs(self, text: CachedText, scouted: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        z = text.layers[0].normalise(self._states(self.first))
        return z[: self.tail - self.first], z[self.tail - self.first :], scouted

    def route(self, scores: Tensor) -> np.ndarray:
        """The chunks to deepen at once."""
        count = math.ceil(self.decoder.config.deepened_share * len(scores))
        best = scores.topk(count).indices.cpu().numpy() + self.first // CHUNK
        return np.union1d(best, np.arange(self.tail // CHUNK - BEFORE_TAIL, self.tail // CHUNK))

    def demands(self, answer: Sequence[int]) -> np.ndarray:
        """The skimmed chunks that this answer's next token may be copied from."""
        if not len(places := quoted_at(self.prompt[: self.tail], answer)):
            return places
        chunks = np.unique(np.minimum([places - 1, places + AHEAD], self.tail - 1) // CHUNK)
        return chunks[self.skimmed[chunks]]

    def deepen_on_demand(self, text: CachedText, chunks: np.ndarray) -> None:
        """Before the last token of the answer that `demands` these chunks runs."""
        self._deepen(text, self._take(text, chunks))
        self.demanded[chunks] = True

    def _why_unsafe(self, scouted: Tensor) -> str:
        own = self.decoder.question_router
        if not own.gate(own.gate.state(scouted)) > 0:
            return "the gate did not pass it as a look-up that is safe to skim"
        return "" if own.router.finds_question(scouted) else "the gate found no question at its end"

    def _has_rule(self, text: CachedText) -> bool:
        if not (length := first_turn(self.decoder.config, text.ids[: self.length])):
            return False
        self.flops[self.start] += dense_flops(self.decoder, np.arange(length), self.lower, 0).sum()
        return bool(self.decoder.question_router.gate.rules(first_turn_state(text, length)) > 0)

    def _estimate(self, text: CachedText, start: int, layers: range) -> None:
        if start < self.tail:
            text.estimate(text.span(start, self.tail), layers, self._states(start, self.tail))
            self.flops[start : self.tail] += len(layers) * self.decoder.costs.kv

    def _take(self, text: CachedText, chunks: np.ndarray) -> Tensor:
        """The columns of those of the chunks that are skimmed, which no longer count as such."""
        chunks = chunks[self.skimmed[chunks]]
        self.skimmed[chunks] = False
        return torch.from_numpy((chunks[:, None] * CHUNK + np.arange(CHUNK)).ravel()).to(text.slots.device)

    def _deepen(self, text: CachedText, columns: Tensor) -> None:
        ends = int(columns[-1]) == self.length - 1
        x = self._run(text, columns, self.upper, self.states[columns - self.start], ends)
        if ends:
            self.hidden = x[-1:]

    def _states(self, start: int, end: int | None = None) -> Tensor:
        return self.states[start - self.start : (end or self.length) - self.start]

    def _run(
        self, text: CachedText, columns: Tensor, layers: range, x: Tensor | None = None, wanted: int = 0
    ) -> Tensor:
        own = columns.cpu().numpy()
        self.flops[own] += dense_flops(self.decoder, own, layers, wanted)
        return text.run(columns, layers, x, wanted)


def dense_flops(decoder: Decoder, columns: np.ndarray, layers: range, wanted: int) -> np.ndarray:
    """What these layers cost for each token. In the last one, all but the `wanted` last tokens only leave keys."""
    costs, flops = decoder.costs, np.zeros(len(columns))
    for layer in layers:
        keys = np.minimum(columns + 1, costs.shape.windows[layer] or columns + 1)
        own = costs.projections(Unit(layer, "block")) + keys * costs.per_key
        if layer == len(costs.shape.windows) - 1:
            own = np.where((np.arange(len(columns)) >= len(columns) - wanted) | (columns == 0), own, costs.kv)
        flops += own
    return flops
