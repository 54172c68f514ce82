"""Log-probabilities, in the two forms that OpenAI's API has for them."""

import codecs
from collections.abc import Iterable
from typing import Any

from hf_mod.runtime.detokenizer import Vocabulary
from hf_mod.runtime.sampler import Logprob
from hf_mod.runtime.sequence import Output, Sequence

LOWEST = -9999.0  # OpenAI's value for what cannot happen; JSON has no infinity


def chat_logprobs(vocabulary: Vocabulary, sequence: Sequence, outputs: Iterable[Output]) -> dict[str, Any]:
    """The token that ends the turn is no part of the content."""

    def entry(token: int, value: float) -> dict[str, Any]:
        return {
            "token": token_text(vocabulary, token),
            "logprob": _finite(value),
            "bytes": [*vocabulary.bytes_of(token)],
        }

    content = [
        entry(token, logprob.value) | {"top_logprobs": [entry(*each) for each in logprob.top]}
        for token, _, logprob, *_ in outputs
        if token is not None and logprob is not None and token not in sequence.sampler.ends
    ]
    return {"content": content}


class CompletionLogprobs:
    """Those of one choice, in pieces. It follows where each token begins in the prompt's text and the answer's."""

    def __init__(self, vocabulary: Vocabulary, prompt: str) -> None:
        self.vocabulary, self.prompt, self.offset = vocabulary, prompt, len(prompt)
        self.utf8 = codecs.getincrementaldecoder("utf-8")("replace")

    def rows(self, sequence: Sequence, outputs: Iterable[Output], echo: bool) -> dict[str, list[Any]]:
        rows = self._prompt_rows(sequence) if echo else []
        for token, _, logprob, *_ in outputs:
            if token is not None:
                rows.append(self._row(token, logprob, self.offset))
                if token not in self.vocabulary.special or token in sequence.params.shown:
                    self.offset += len(self.utf8.decode(self.vocabulary.bytes_of(token)))
        names = "tokens", "token_logprobs", "top_logprobs", "text_offset"
        return {name: [row[column] for row in rows] for column, name in enumerate(names)}

    def _prompt_rows(self, sequence: Sequence) -> list[tuple[Any, ...]]:
        """The first token has no log-probability. One that the tokenizer added, such as BOS, takes up no text."""
        rows, offset = [], 0
        for token, logprob in zip(sequence.token_ids, [None, *sequence.prompt_logprobs], strict=False):
            rows.append(self._row(token, logprob, offset))
            text = self.utf8.decode(self.vocabulary.bytes_of(token))
            found = (each for each in (text, text.removeprefix(" ")) if self.prompt.startswith(each, offset))
            offset += len(next(found, "" if token in self.vocabulary.special else text))
        return rows

    def _row(self, token: int, logprob: Logprob | None, offset: int) -> tuple[Any, ...]:
        if logprob is None:
            return token_text(self.vocabulary, token), None, None, offset
        top = dict[str, float]()
        for each, value in (*logprob.top, (token, logprob.value)):
            top.setdefault(token_text(self.vocabulary, each), _finite(value))
        return token_text(self.vocabulary, token), _finite(logprob.value), top, offset


def token_text(vocabulary: Vocabulary, token: int) -> str:
    try:
        return vocabulary.bytes_of(token).decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in vocabulary.bytes_of(token))


def _finite(value: float) -> float:
    return value if value > LOWEST else LOWEST
