"""Which files of a folder make up a checkpoint. Whatever is not named here stays behind."""

import json
import os
import re
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

from transformers.dynamic_module_utils import get_relative_import_files

from hf_mod.checkpoint.configs import adapter_base
from hf_mod.checkpoint.names import explained
from hf_mod.checkpoint.recipe import FILE, read_steps
from hf_mod.checkpoint.stored import INDEX, SINGLE, in_folder, weight_files
from hf_mod.model.errors import MoDError
from hf_mod.model_cards.inheritance import CARD, LICENCES, pictures, read_card
from hf_mod.model_cards.picture import PICTURE

_CONFIGS = "config.json", "tokenizer_config.json"
_OF_THE_WEIGHTS = FILE, PICTURE, "generation_config.json"
# Transformers applies an adapter that lies beside the weights.
_WEIGHTS = re.compile(
    r"(pytorch_|adapter_)?model(-\d+-of-\d+)?\.(safetensors|bin)(\.index\.json)?|adapter_config\.json"
)
_TOKENIZER = re.compile(
    r"(tokenizer|tokenizer_config|special_tokens_map|added_tokens|vocab|tekken|chat_template)\.json|(vocab|merges)\.txt"
    r"|(tokenizer|spiece)\.model|[^/]+\.tiktoken|chat_template\.jinja|additional_chat_templates/[^/]+\.jinja"
)


def checkpoint_files(folder: Path) -> dict[str, Path | bytes]:
    """By their names in a repo: all but the card and its generated picture."""
    if adapter_base(folder) is not None:
        raise MoDError(f"{folder} is an adapter, not a whole checkpoint. Upload it with: hf upload REPO_ID {folder}")
    present = (file.relative_to(folder).as_posix() for pattern in ("*", "*/*.jinja") for file in folder.glob(pattern))
    optional = ["generation_config.json", *LICENCES, *filter(_TOKENIZER.fullmatch, present)]
    optional += [name for name in pictures(read_card(folder / CARD)) if name != PICTURE]
    optional += [FILE] if read_steps(folder) else []
    with explained(folder):
        configs = {name: json.loads((folder / name).read_bytes()) for name in _CONFIGS if (folder / name).is_file()}
        weights = [Path(name).name for name in weight_files(in_folder(folder))]  # never one outside the folder
        weights += [] if weights == [SINGLE] else [INDEX]
        code = [name for config in configs.values() for name in _modules(config)]
        if missing := [name for name in (*weights, *code) if not (folder / name).is_file()]:
            raise MoDError(f"{folder} lacks {missing[0]}. Convert it again, or save it with model.save_pretrained().")
        code += [Path(file).name for name in set(code) for file in get_relative_import_files(folder / name)]
    names = [*configs, *weights, *code, *(name for name in optional if os.path.isfile(folder / name))]
    cleaned = {name: clean for name, config in configs.items() if (clean := _without_paths(config)) != config}
    return {name: json.dumps(cleaned[name], indent=2).encode() if name in cleaned else folder / name for name in names}


def has_tokenizer(names: Iterable[str]) -> bool:
    return any(map(_TOKENIZER.fullmatch, names))


def stale_files(old: Iterable[str], new: Collection[str]) -> list[str]:
    """Files of an earlier push that would be loaded in place of the new ones, or describe other weights."""
    kinds = (_WEIGHTS, _TOKENIZER) if has_tokenizer(new) else (_WEIGHTS,)
    replaced = (name for name in old if name in _OF_THE_WEIGHTS or any(kind.fullmatch(name) for kind in kinds))
    return [name for name in replaced if name not in new]


def _modules(config: dict[str, Any]) -> list[str]:
    """The files that `auto_map` names, less those in other repos."""
    entries = config.get("auto_map") or {}
    entries = entries.values() if isinstance(entries, dict) else entries
    classes = (name for entry in entries for name in (entry if isinstance(entry, list) else [entry]))
    return [f"{Path(name).name.partition('.')[0]}.py" for name in classes if name and "--" not in name]


def _without_paths(config: dict[str, Any]) -> dict[str, Any]:
    """Transformers leaves the place that a model or tokenizer was loaded from in some configs."""
    return {
        key: _without_paths(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if not (key.endswith(("_path", "_file", "_dir", "source")) and isinstance(value, str) and os.path.isabs(value))
    }
