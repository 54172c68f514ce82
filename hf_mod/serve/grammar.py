"""Holding an answer to a JSON schema, or to calls of given tools, with llguidance."""

import hashlib
import json
from collections.abc import Sequence
from typing import Any

import torch
from llguidance import LLMatcher
from llguidance.hf import from_tokenizer
from torch import Tensor

from hf_mod.chat.call_formats import CallFormat, Schemas
from hf_mod.chat.parsing import Tags
from hf_mod.model.errors import MoDError
from hf_mod.serve.grammar_trial import compiles_safely

# Given free white space, a small model may write nothing else. A request cannot have keywords passed over.
_JSON = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?", "lenient": False}
_ANY_TEXT = "/(?s:.*)/"


class Grammar:
    """A sampler's constraint, for one answer."""

    def __init__(self, matcher: LLMatcher) -> None:
        self.matcher, self.consumed = matcher, 0

    def copy(self) -> "Grammar":
        """For another answer, before this one begins."""
        return Grammar(self.matcher.deep_copy())

    def __call__(self, answer: list[int], scores: Tensor) -> Tensor:
        """The scores, [vocabulary], of the tokens that may follow the answer so far."""
        self.matcher.consume_tokens(answer[self.consumed :])
        self.consumed, allowed = len(answer), bytearray(self.matcher.compute_logit_bias())
        if self.matcher.is_error():
            raise MoDError(f"The answer cannot be held to its schema: {_first_line(self.matcher.get_error())}")
        forbidden = torch.frombuffer(allowed, dtype=torch.uint8, count=len(scores)) == 0
        return scores.masked_fill(forbidden.to(scores.device), -torch.inf)


class GrammarCompiler:
    def __init__(self, tokenizer: Any, vocabulary: int, end_ids: Sequence[int]) -> None:
        if not tokenizer.is_fast or not end_ids:
            raise MoDError("Structured output needs a model with a tokenizer.json and an end-of-sequence token.")
        self.added, self.safe = tokenizer.get_added_vocab(), set[bytes]()  # digests of grammars that passed
        try:
            self.tokenizer = from_tokenizer(tokenizer, max(vocabulary, len(tokenizer)), list(end_ids))
        except ValueError as error:
            raise MoDError(f"Structured output cannot use this model's tokenizer: {error}") from None

    def compile(
        self,
        schema: dict[str, Any] | None,
        calls: CallFormat | None = None,
        tools: Schemas | None = None,
        required: bool = False,
        parallel: bool = True,
        tags: Tags | None = None,
        reasoning: bool = False,
    ) -> Grammar:
        """The answer fits `schema`, or is any text if that is None, or calls `tools`. Reasoning may come before it."""
        rules, answers = list[str](), list[str]()
        if calls and tools:
            rules += self._call_rules(calls, tools, parallel)
            answers.append(f"{self._tag(calls.opener)} calls")
        if schema is not None and not required:
            answers.append(_json_rule(schema))
        elif calls and not required:
            opener = calls.opener
            answers += [_ANY_TEXT, f"{self._text_through(opener, rules)} calls"] if opener else [r"/\s*[^{\s](?s:.*)/"]
        thought = ""
        if tags:
            rules.append(rf"thought: {self._text_through(tags[1], rules)} /\n{{1,2}}/?")
            thought = "thought" if reasoning else f"({self._tag(tags[0])} thought)?"
        rules += [f"start: {thought} answer", *(f"answer_{index}: {each}" for index, each in enumerate(answers))]
        rules.append("answer: " + " | ".join(f"answer_{index}" for index in range(len(answers))))
        return self._compiled(LLMatcher.grammar_from_lark("\n".join(rules)), "tools" if tools else "response_format")

    def _compiled(self, grammar: str, field: str) -> Grammar:
        if (digest := hashlib.sha256(grammar.encode()).digest()) not in self.safe:
            if not compiles_safely(grammar):
                raise MoDError(f"{field}: The schema cannot be compiled: it is too deep, or takes too long.")
            self.safe = {digest} if len(self.safe) > 1024 else self.safe | {digest}
        matcher = LLMatcher(self.tokenizer, grammar, log_level=0)
        if matcher.is_error():
            raise MoDError(f"{field}: The schema cannot be compiled: {_first_line(matcher.get_error())}")
        return Grammar(matcher)

    def _call_rules(self, form: CallFormat, tools: Schemas, parallel: bool) -> list[str]:
        """`calls` is all that follows the first opener."""
        rules, each = [], []
        for index, (name, schema) in enumerate(tools.items()):
            rules.append(f"arguments_{index}: {_json_rule({'type': 'object'} | schema)}")
            if form.separator:
                each.append(f"{_literal(name)} {self._tag(form.separator)} arguments_{index}")
            else:
                head = f'{{"name": "{name}", "{form.arguments_key}": '
                each.append(f'{_literal(head)} arguments_{index} "}}"')
        padding = _literal(form.padding)
        rules.append(f"call: {padding} ({' | '.join(each)}) {padding} {self._tag(form.closer)}")
        more = '", "' if form.listed else f"{padding} {self._tag(form.opener)}"
        calls = f"call ({more} call)*" if parallel and form.opener else "call"
        return [*rules, f'calls: " "? "[" {calls} "]"' if form.listed else f"calls: {calls}"]

    def _special(self, tag: str) -> bool:
        return tag in self.added and self.tokenizer.is_special_token(self.added[tag])

    def _tag(self, tag: str) -> str:
        return f"<[{self.added[tag]}]>" if self._special(tag) else _literal(tag)

    def _text_through(self, tag: str, rules: list[str]) -> str:
        """Any text up to the first of these tags, and the tag."""
        if self._special(tag):
            return f"{_ANY_TEXT} {self._tag(tag)}"
        rules.append(f"through_{len(rules)}[lazy]: {_ANY_TEXT} {_literal(tag)}")
        return f"through_{len(rules) - 1}"


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False) if text else ""


def _json_rule(schema: dict[str, Any]) -> str:
    return f"%json {json.dumps(schema | {'x-guidance': _JSON})}"


def _first_line(text: str) -> str:
    """Without its place in our own grammar, which the client has never seen."""
    return text.strip().partition("\n")[0].rpartition("failed to compile JSON schema: ")[2][:300]
