"""A model's tokenizer, and text in the form that the model reads."""

from collections.abc import Collection, Mapping
from numbers import Integral
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer, PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from hf_mod.arguments.checks import FEWEST_TOKENS, LOSS_ON, PACKINGS, check_path, check_string
from hf_mod.checkpoint.names import Name, explained
from hf_mod.data import TOKEN_LIMIT, Data, Packed, Tokens, Windows, check_data, load_tokens
from hf_mod.model.errors import MoDError, check_choice
from hf_mod.model.flops import CONTEXT

TOKENIZER_FILES = "tokenizer.json", "tokenizer_config.json", "tokenizer.model", "vocab.json"  # any one is a sign of it


def find_tokenizer(model: Name | PreTrainedModel, trust_remote_code: bool = False, **access: Any) -> Any:
    """The tokenizer that is saved with a model, or None."""
    name = model.name_or_path if isinstance(model, PreTrainedModel) else str(model)
    if not name or (Path(name).is_dir() and not any((Path(name) / file).exists() for file in TOKENIZER_FILES)):
        return None
    with explained(f"the tokenizer of {name}"):
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=trust_remote_code, **access)
    if (
        len(tokenizer) <= len(tokenizer.added_tokens_decoder)
        and not tokenizer("a b", add_special_tokens=False).input_ids
    ):
        raise MoDError(f"The tokenizer of {name} has no vocabulary. Is its tokenizer.json missing?")
    return tokenizer


def load_tokenizer(model: Name | PreTrainedModel, tokenizer: Any = None) -> Any:
    tokenizer = find_tokenizer(model) if tokenizer is None else tokenizer
    if tokenizer is None:
        raise missing_tokenizer(model)
    return tokenizer


def check_tokenizer(tokenizer: Any) -> None:
    if not isinstance(tokenizer, PreTrainedTokenizerBase | None):
        raise MoDError(f"tokenizer takes what AutoTokenizer.from_pretrained returns, not a {type(tokenizer).__name__}.")


def missing_tokenizer(model: Name | PreTrainedModel) -> MoDError:
    if isinstance(model, PreTrainedModel):
        return MoDError("This model did not come with a tokenizer. Pass one as tokenizer=.")
    return MoDError(f"{model} has no tokenizer. Save one into that folder with tokenizer.save_pretrained().")


def window_length(config: PreTrainedConfig, length: int | None = None) -> int:
    limit = config.max_position_embeddings
    if length is not None and not (isinstance(length, Integral) and 2 <= length <= limit):
        raise MoDError(f"This model reads from 2 to {limit} tokens at a time, not {length!r}.")
    return int(length or min(CONTEXT, limit))


def check_vocabulary(highest_id: int, config: PreTrainedConfig) -> None:
    if highest_id >= config.vocab_size:
        raise MoDError(f"The tokenizer gives ids past the model's {config.vocab_size}. Is it this model's tokenizer?")


def check_text(data: Data | None, column: str | None) -> None:
    """For a command that can do without data."""
    check_string("--column", column, optional=True)
    if data is not None:
        for source in data if isinstance(data, Collection) and not isinstance(data, str | Mapping) else [data]:
            check_path("--data", source)
        check_data(data, column=column)
    elif column is not None:
        raise MoDError("--column has no effect without --data.")


def check_enough(tokens: int) -> None:
    if tokens < FEWEST_TOKENS:
        raise MoDError(f"There is too little text to learn from: {tokens} tokens. Give a few thousand or more.")


def load_text(
    data: Data,
    column: str | None,
    tokenizer: Any,
    config: PreTrainedConfig,
    limit: int = TOKEN_LIMIT,
    sample: int | None = None,
) -> Tokens:
    """Give `sample` when only about that many tokens will be used, and most of a large text is never tokenised."""
    tokens = load_tokens(data, tokenizer, column=column, limit=limit, sample=sample)
    check_vocabulary(tokens.highest_id, config)
    return tokens


def load_windows(data: Data, column: str | None, tokenizer: Any, config: PreTrainedConfig, length: int) -> Windows:
    return load_text(data, column, tokenizer, config).windows(length)


def load_examples(
    data: Data,
    column: str | None,
    tokenizer: Any,
    config: PreTrainedConfig,
    length: int,
    packing: str,
    loss_on: str,
    limit: int = TOKEN_LIMIT,
) -> Packed:
    check_choice("--packing", packing, PACKINGS)
    check_choice("--loss-on", loss_on, LOSS_ON)
    tokens = load_text(data, column, tokenizer, config, limit)
    return tokens.packed(length, apart=packing == "apart", answers_only=loss_on == "answers")
