"""The source's files other than its weights. A damaged one is refused, where Transformers might go on without it."""

from typing import Any

from jinja2 import TemplateSyntaxError
from transformers import GenerationConfig

from hf_mod.checkpoint.names import explained, read_json
from hf_mod.checkpoint.source.model_location import ModelLocation
from hf_mod.checkpoint.text import TOKENIZER_FILES, find_tokenizer
from hf_mod.model.errors import MoDError

_WITH_TOKENIZER = "special_tokens_map.json", "added_tokens.json", "merges.txt", "chat_template.jinja"


def read_tokenizer(location: ModelLocation, trust_remote_code: bool) -> Any:
    """None if there is none."""
    if not any(map(location.find, TOKENIZER_FILES)):
        return None
    templates = [name for name in location.unused() if name.startswith("additional_chat_templates/")]
    for name in (*TOKENIZER_FILES, *_WITH_TOKENIZER, *templates):
        if (file := location.find(name)) and name.endswith(".json"):
            read_json(file)
    tokenizer = find_tokenizer(location.name, trust_remote_code, **location.access)
    location.used.update(tokenizer.vocab_files_names.values())
    # Checkpoints that take pictures too can keep the template with their processor's files.
    if not tokenizer.chat_template and (file := location.find("chat_template.json")):
        tokenizer.chat_template = read_json(file).get("chat_template")
    if tokenizer.chat_template:
        _check_template(tokenizer, location.name)
    return tokenizer


def _check_template(tokenizer: Any, owner: str) -> None:
    try:
        tokenizer.apply_chat_template([{"role": "user", "content": "Hello"}], tokenize=False)
    except TemplateSyntaxError as error:
        raise MoDError(f"The chat template of {owner} is damaged: {error.message}") from None
    except Exception:  # a sound template may insist on another kind of conversation
        return


def read_generation_config(locations: list[ModelLocation]) -> GenerationConfig:
    """The first that there is. Without any, older models have these settings in their config."""
    for location in locations:
        if file := location.find("generation_config.json"):
            with explained(file):
                return GenerationConfig.from_dict(read_json(file))
    with explained(locations[-1].name):
        return GenerationConfig.from_pretrained(
            locations[-1].name, "config.json", _from_model_config=True, **locations[-1].access
        )
