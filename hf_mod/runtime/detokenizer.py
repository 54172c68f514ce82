"""An answer's text, a token at a time. The pieces add up to the text of the whole answer."""

from collections.abc import Sequence

from transformers import PreTrainedTokenizerBase

CONTEXT = 8  # tokens before a new one, on which its text can depend


class Detokenizer:
    """It holds back an unfinished character, and text that may turn out to begin one of the `stops`.

    `after` are the tokens that the answer continues. Without them, some tokenizers drop its first space.
    """

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        stops: Sequence[str] = (),
        include_stop: bool = False,
        after: Sequence[int] = (),
    ) -> None:
        self.tokenizer, self.stops, self.include_stop = tokenizer, stops, include_stop
        self.stopped = False
        self._settled, self._pending = list(after[-CONTEXT:]), list[int]()
        self._held = ""

    def add(self, token: int | None, last: bool = False, may_stop: bool = True) -> str:
        """The text that is now certain. After the `last` token, which is None if it has no text, nothing is held."""
        self._pending += [] if token is None else [token]
        before, after = self._decode(self._settled), self._decode(self._settled + self._pending)
        if last or not after.endswith("\N{REPLACEMENT CHARACTER}"):
            self._held += after[len(before) :]
            if len(after) > len(before):
                self._settled, self._pending = self._pending, []
        text = self._held
        found = [(text.index(stop), stop) for stop in self.stops if may_stop and stop in text]
        if found:
            start, stop = min(found, key=lambda each: each[0] + len(each[1]))
            self.stopped, end = True, start + len(stop) * self.include_stop
        else:
            end = len(text) if last else self._safe_end(text)
        self._held = text[end:]
        return text[:end]

    def _safe_end(self, text: str) -> int:
        starts = range(max(0, len(text) - max(map(len, self.stops), default=0) + 1), len(text))
        return next((at for at in starts if any(stop.startswith(text[at:]) for stop in self.stops)), len(text))

    def _decode(self, ids: list[int]) -> str:
        return self.tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)
