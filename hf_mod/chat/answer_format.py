"""How one model marks the reasoning and the tool calls in its answers."""

from typing import Any

from hf_mod.chat.call_formats import Schemas, call_format
from hf_mod.chat.parsing import AnswerParser, DeclaredParser, Tags
from hf_mod.model.errors import MoDError

_REASONING_TAGS = ("<think>", "</think>"), ("[THINK]", "[/THINK]")
_PROMPT_END = 16  # tokens, which hold any opening tag and the white space after it


class AnswerFormat:
    """`model_type` is that of the source. A format that only the tokenizer declares can be read, but not enforced."""

    def __init__(self, tokenizer: Any, model_type: str) -> None:
        self.tokenizer, self.added, template = tokenizer, tokenizer.get_added_vocab(), str(tokenizer.chat_template)
        self.tags = next((tags for tags in _REASONING_TAGS if tags[0] in template or tags[0] in self.added), None)
        self.calls = call_format(template, model_type)
        self.declared = self.calls is None and bool(getattr(tokenizer, "response_template", None))
        self.call_tokens = self._ids(self.calls.tags[:1] if self.calls else [])

    def check_tools(self, callable_tools: bool, enforced: bool) -> None:
        if callable_tools and self.calls is None and not self.declared:
            raise MoDError("tools: This server does not know the format in which this model writes its calls.")
        if enforced and self.calls is None:
            raise MoDError("tool_choice: This model's calls cannot be held to a grammar. Use auto, without strict.")

    def shown(self, callable_tools: bool) -> list[int]:
        """The tokens whose text the parser must see, even if they are special."""
        if self.declared:
            return self._ids([token for token in self.added if token in str(self.tokenizer.response_template)])
        return self._ids([*(self.tags or ()), *(self.calls.tags if self.calls and callable_tools else ())])

    def reasoning_after(self, prompt: list[int]) -> tuple[Tags | None, bool]:
        """The tags of the reasoning that may follow, and whether the template has opened it. It may have closed it."""
        end = self.tokenizer.decode(prompt[-_PROMPT_END:]).rstrip() if self.tags else ""
        return (
            (self.tags, end.endswith(self.tags[0])) if self.tags and not end.endswith(self.tags[1]) else (None, False)
        )

    def parser(
        self, prompt: list[int], tools: Schemas, text_before_calls: bool
    ) -> AnswerParser | DeclaredParser | None:
        if self.declared:
            return DeclaredParser(self.tokenizer, prompt, [{"name": name, "parameters": tools[name]} for name in tools])
        if not (self.tags or tools):
            return None
        return AnswerParser(*self.reasoning_after(prompt), self.calls if tools else None, tools, text_before_calls)

    def _ids(self, tags: list[str]) -> list[int]:
        return [self.added[tag] for tag in tags if tag in self.added]
