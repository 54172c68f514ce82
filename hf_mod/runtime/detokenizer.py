"""An answer's text, a token at a time. The pieces add up to the text of the whole answer."""

import codecs
import re
from collections.abc import Collection, Sequence
from functools import lru_cache

from transformers import PreTrainedTokenizerBase

_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
# A byte-level vocabulary writes a printable byte as itself, and the others as the characters from 256 on.
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE}
_BYTE_OF |= {chr(256 + at): byte for at, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))}
_SURROGATES = range(0xD800, 0xE000)  # no decoded text has one, so each can stand in for a special token


class Vocabulary:
    """The bytes of each token, which need not be whole characters."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self.tokenizer, self._known = tokenizer, dict[int, bytes]()
        added = tokenizer.added_tokens_decoder.items()
        self.special = {token: each.content for token, each in added if each.special}
        self._before = tokenizer.encode("a", add_special_tokens=False)

    def bytes_of(self, token: int, first: bool = False) -> bytes:
        """As the `first` of a text, a SentencePiece token loses the space that it begins with."""
        if first:
            return self._bytes_after([], token)
        if token not in self._known:
            self._known[token] = self._bytes_after(self._before, token)
        return self._known[token]

    def _bytes_after(self, before: list[int], token: int) -> bytes:
        if not self.tokenizer.is_fast and token >= len(self.tokenizer):  # an embedding may have spare rows
            return b""
        text = self._decode([*before, token])[len(self._decode(before)) :]
        if "\N{REPLACEMENT CHARACTER}" in text:
            piece = self.tokenizer.convert_ids_to_tokens(token)
            if re.fullmatch(r"<0x[0-9A-F]{2}>", piece):
                return bytes.fromhex(piece[3:5])
            if all(letter in _BYTE_OF for letter in piece):
                return bytes(_BYTE_OF[letter] for letter in piece)
        return text.encode()

    def _decode(self, ids: list[int]) -> str:
        return self.tokenizer.decode(ids, clean_up_tokenization_spaces=False)


vocabulary_of = lru_cache(4)(Vocabulary)


class Detokenizer:
    """It holds back an unfinished character, and text that may turn out to begin one of the `stops`.

    `after` are the tokens that the answer continues; without them it is a text of its own. Special tokens have no
    text, but for those that are `shown`. A stop string that spells one out matches it all the same.
    """

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        stops: Sequence[str] = (),
        include_stop: bool = False,
        after: Sequence[int] = (),
        shown: Collection[int] = (),
    ) -> None:
        self.vocabulary, self.include_stop, self.shown = vocabulary_of(tokenizer), include_stop, shown
        self.stops, self.stopped = [stop for stop in stops if stop], False
        self._first, self._held = not after, ""
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")
        self._utf8.decode(b"".join(map(self.vocabulary.bytes_of, after[-3:])))  # ids may end inside a character

        spelt = "\0".join(self.stops)
        hidden = [token for token, text in self.vocabulary.special.items() if text in spelt and token not in shown]
        self._stand_ins = dict(zip(hidden, map(chr, _SURROGATES), strict=False))
        self._spellings = {ord(sign): self.vocabulary.special[token] for token, sign in self._stand_ins.items()}
        self.stops += {self._with_stand_ins(stop) for stop in self.stops} - set(self.stops)
        self._longest, self._initials = max(map(len, self.stops), default=0), {stop[0] for stop in self.stops}

    def add(self, token: int | None, last: bool = False, may_stop: bool = True) -> str:
        """The text that is now certain. After the `last` token, which is None if it has no text, nothing is held."""
        searched, text = len(self._held), self._held + self._text_of(token)
        text += self._utf8.decode(b"", final=True) if last else ""
        places = ((text.find(stop, max(0, searched - len(stop) + 1)), stop) for stop in self.stops if may_stop)
        # The stop that is complete first counts, so that it does not matter how the text falls into tokens.
        if found := min(((at + len(stop), at) for at, stop in places if at >= 0), default=None):
            self.stopped, (end, start) = True, found
            return self._visible(text[:start]) + text[start:end].translate(self._spellings) * self.include_stop
        end = len(text) if last else self._safe_end(text)
        self._held = text[end:]
        return self._visible(text[:end])

    def _text_of(self, token: int | None) -> str:
        if token is None or (token in self.vocabulary.special and token not in self.shown):
            return "" if token is None else self._stand_ins.get(token, "")
        first, self._first = self._first, False
        return self._utf8.decode(self.vocabulary.bytes_of(token, first))

    def _with_stand_ins(self, stop: str) -> str:
        for sign, spelling in self._spellings.items():
            stop = stop.replace(spelling, chr(sign))
        return stop

    def _visible(self, text: str) -> str:
        return text.translate(dict.fromkeys(self._spellings)) if self._spellings else text

    def _safe_end(self, text: str) -> int:
        starts = (at for at in range(max(0, len(text) - self._longest + 1), len(text)) if text[at] in self._initials)
        return next((at for at in starts if any(stop.startswith(text[at:]) for stop in self.stops)), len(text))
