"""The source's files other than its weights. A damaged one is refused, where Transformers might go on without it."""

from typing import Any

from jinja2 import TemplateSyntaxError
from transformers import GenerationConfig

from hf_mod.checkpoint.names import explained, read_json
from hf_mod.checkpoint.source.model_location import Place
from hf_mod.checkpoint.text import TOKENIZER_FILES, find_tokenizer
from hf_mod.model.errors import MoDError

_WITH_TOKENIZER = "special_tokens_map.json", "added_tokens.json", "merges.txt", "chat_template.jinja"


def read_tokenizer(place: Place, trust_remote_code: bool) -> Any:
    """None if there is none."""
    if not any(map(place.find, TOKENIZER_FILES)):
        return None
    templates = [name for name in place.unused() if name.startswith("additional_chat_templates/")]
    for name in (*TOKENIZER_FILES, *_WITH_TOKENIZER, *templates):
        if (file := place.find(name)) and name.endswith(".json"):
            read_json(file)
    tokenizer = find_tokenizer(place.name, trust_remote_code, **place.access)
    place.used.update(tokenizer.vocab_files_names.values())
    # Checkpoints that take pictures too can keep the template with their processor's files.
    if not tokenizer.chat_template and (file := place.find("chat_template.json")):
        tokenizer.chat_template = read_json(file).get("chat_template")
    if tokenizer.chat_template:
        _check_template(tokenizer, place.name)
    return tokenizer


def _check_template(tokenizer: Any, owner: str) -> None:
    try:
        tokenizer.apply_chat_template([{"role": "user", "content": "Hello"}], tokenize=False)
    except TemplateSyntaxError as error:
        raise MoDError(f"The chat template of {owner} is damaged: {error.message}") from None
    except Exception:  # a sound template may insist on another kind of conversation
        return


def read_generation_config(places: list[Place]) -> GenerationConfig:
    """The first that there is. Without any, older models have these settings in their config."""
    for place in places:
        if file := place.find("generation_config.json"):
            with explained(file):
                return GenerationConfig.from_dict(read_json(file))
    with explained(places[-1].name):
        return GenerationConfig.from_pretrained(
            places[-1].name, "config.json", _from_model_config=True, **places[-1].access
        )
