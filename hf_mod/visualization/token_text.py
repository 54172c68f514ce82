"""A text as tokens, and as pieces that can each be shown on their own."""

import bisect
from typing import Any

import regex

from hf_mod.model.errors import MoDError
from hf_mod.terminal.escaping import inert
from hf_mod.visualization.token_kinds import OTHER, Token, Words


def split(text: str, tokenizer: Any, limit: int) -> tuple[list[Token], list[str]]:
    """The tokens, and the text cut between them. Tokens that share a character, such as an emoji, share a piece."""
    if not getattr(tokenizer, "is_fast", False):
        raise MoDError("This tokenizer cannot say where its tokens are in the text. Use one with a tokenizer.json.")
    encoded = tokenizer(text, return_offsets_mapping=True, return_special_tokens_mask=True, verbose=False)
    ids, offsets, added = encoded["input_ids"], encoded["offset_mapping"], encoded["special_tokens_mask"]
    if len(ids) > limit:
        raise MoDError(f"The text has {len(ids):,} tokens, and routes shows at most {limit:,}. Give a shorter one.")
    if all(added):
        raise MoDError("The tokenizer finds no token in this text. Give some other text.")

    edges = [0, *(found.end() for found in regex.finditer(r"\X", text))]  # of characters as a reader sees them
    groups: list[list[int]] = []
    cuts = [0]
    for index, (start, end) in enumerate(offsets):
        if not groups or start >= cuts[-1] or added[index]:
            groups.append([])
            cuts.append(cuts[-1])
        groups[-1].append(index)
        cuts[-1] = max(cuts[-1], edges[bisect.bisect_left(edges, end)])
    cuts[-1] = len(text)

    words, special = Words(text, tokenizer), set(tokenizer.all_special_ids)
    tokens, pieces = [], []
    for piece, group in enumerate(groups):
        shown = text[cuts[piece] : cuts[piece + 1]]
        pieces.append(inert(shown.replace("\r\n", "\n"), keep="\n\t"))
        for part, index in enumerate(group, 1):
            label = inert(shown or tokenizer.convert_ids_to_tokens(ids[index]))
            label = label.strip(" ") or "\u2423" * len(label)
            kind, word = (OTHER, "") if ids[index] in special else words.at(*offsets[index])
            label += f" ({part}/{len(group)})" * (len(group) > 1)
            tokens.append(Token(ids[index], piece, label, kind, word, offsets[index][1]))
    return tokens, pieces
