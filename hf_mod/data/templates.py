"""A tokenizer's chat template, made to give the same text on any day and to show its `{% generation %}` blocks."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace
from datetime import datetime
from functools import lru_cache
from itertools import accumulate
from typing import TYPE_CHECKING, Any

from jinja2 import TemplateError

from .pieces import Message, Span

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

TEMPLATE_ERRORS = (TemplateError, TypeError, ValueError, LookupError, AttributeError, ArithmeticError, RecursionError)

# Some templates print today's date, which would give a run that is resumed tomorrow other tokens.
_TODAY = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
_DATE = datetime(2024, 7, 26)
# Transformers can track these blocks, but joins all of the text so far for each one.
_GENERATION = re.compile(r"(\{%[-+]?\s*)(end)?generation(\s*[-+]?%\})")
_BLOCK = "{% macro generation_block() %}{{ block_edge ~ caller() ~ block_edge }}{% endmacro %}\n"
_EDGE = "\udc00edge\ud800"  # half surrogates, which no message keeps


@dataclass(frozen=True)
class Template:
    tokenizer: PreTrainedTokenizerBase
    source: str
    tools: list[Any] | None

    @classmethod
    def of(cls, tokenizer: PreTrainedTokenizerBase, tools: list[Any] | None) -> Template:
        return cls(tokenizer, _prepared(tokenizer.get_chat_template(tools=tools)), tools)

    @property
    def end_of_turn(self) -> str:
        # It is not always the EOS: Gemma has <end_of_turn>, and Phi has <|end|>.
        eos = self.tokenizer.eos_token
        return r"<[^\s<>]+>" + (f"|{re.escape(eos)}" if eos else "")

    def with_one_tool(self) -> Template:
        return replace(self, tools=self.tools and self.tools[:1])

    def render(self, messages: list[Message], edge: str = "", **options: bool) -> str:
        return self.tokenizer.apply_chat_template(
            messages, tools=self.tools, chat_template=self.source, tokenize=False, block_edge=edge, **options
        )

    def tagged(self, messages: list[Message]) -> tuple[str, list[Span]]:
        """The text, and the parts of it that are in generation blocks."""
        parts = self.render(messages, _EDGE).split(_EDGE)
        ends = list(accumulate(map(len, parts)))
        return "".join(parts), list(zip(ends[::2], ends[1::2], strict=False))


@lru_cache(8)
def _prepared(source: str) -> str:
    source = _TODAY.sub(lambda call: call[1] + _DATE.strftime(call[2]) + call[1], source)
    called = _GENERATION.sub(lambda tag: tag[1] + ("endcall" if tag[2] else "call generation_block()") + tag[3], source)
    return source if called == source else _BLOCK + called
