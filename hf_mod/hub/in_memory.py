"""What `model.push_to_hub` does. Saved checkpoints import `push_model` from here, so its name and arguments stay."""

import json
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from huggingface_hub import CommitInfo, metadata_save
from safetensors import safe_open
from transformers import PreTrainedModel

from hf_mod.arguments.checks import check_string
from hf_mod.checkpoint.recipe import FILE, Step, read_steps, write_steps
from hf_mod.checkpoint.stored import weight_files
from hf_mod.checkpoint.text import check_tokenizer, find_tokenizer
from hf_mod.hub.repository import Repository
from hf_mod.hub.upload import upload
from hf_mod.model_cards.card import dense_parent
from hf_mod.model_cards.edits import split_card
from hf_mod.model_cards.inheritance import CARD, Parent, read_card


def push_model(
    model: PreTrainedModel,
    repo_id: str,
    *,
    tokenizer: Any = None,
    commit_message: str | None = None,
    commit_description: str | None = None,
    private: bool | None = None,
    token: str | bool | None = None,
    revision: str | None = None,
    create_pr: bool = False,
    max_shard_size: int | str | None = None,
    tags: list[str] | str | None = None,
) -> CommitInfo:
    tags = [] if tags is None else list(tags) if isinstance(tags, list | tuple | set) else [tags]
    for tag in tags:
        check_string("A tag", tag)
    check_string("commit_message", commit_message, optional=True)
    check_string("commit_description", commit_description, optional=True)
    check_tokenizer(tokenizer)
    repository = Repository(repo_id, private, revision, token, create_pr)
    repository.open()
    with TemporaryDirectory() as scratch:
        folder = Path(scratch)
        model.save_pretrained(folder, max_shard_size=max_shard_size or "50GB")
        tokenizer_at_hand = _add_history(model, folder, tokenizer, token)
        if tokenizer_at_hand is not None:
            tokenizer_at_hand.save_pretrained(folder)
        if tags := [*(model.model_tags or []), *tags]:
            metadata = split_card(read_card(folder / CARD))[0]
            own = metadata.get("tags", [])
            metadata_save(folder / CARD, metadata | {"tags": [*(own if isinstance(own, list) else [own]), *tags]})
        retry = "The model is unchanged. Call push_to_hub again, or keep it with save_pretrained."
        return upload(folder, repository, retry, commit_message, commit_description)


def _add_history(model: PreTrainedModel, folder: Path, tokenizer: Any, token: str | bool | None) -> Any:
    """Bring the recipe, card and licence from where the model came from. Returns the tokenizer to push."""
    if conversion := getattr(model, "_conversion", None):  # from `convert`, and never saved
        step, location, own_tokenizer = conversion
        parent = Parent(location, token)
        parent.copy_licences(folder)
        write_steps(folder, [replace(step, origin=parent.metadata()), Step("python", {})])
        return own_tokenizer if tokenizer is None else tokenizer

    parent, source = Parent(model.name_or_path, token, getattr(model, "_revision", None)), dense_parent(model.config)
    found = parent.file("config.json")
    routed = found is not None and json.loads(found.read_bytes()).get("model_type") == model.config.model_type
    recipe = parent.file(FILE) if routed else None
    steps = read_steps(recipe.parent) if recipe else []
    if routed:
        parent.copy_card(folder)
    if not steps:
        source.copy_licences(folder)
    elif steps[-1].command == "python" or _is_unchanged(model, parent):
        write_steps(folder, steps)
    else:
        write_steps(folder, [*steps, Step("python", {})])
    for place in (parent, source):
        if tokenizer is None and (place.file("tokenizer_config.json") or place.file("tokenizer.json")):
            tokenizer = find_tokenizer(place.name, **place.access)
    return tokenizer


def _is_unchanged(model: PreTrainedModel, parent: Parent) -> bool:
    """Whether the weights are still those that were loaded, and so those that were measured."""
    find, state = partial(parent.file, download=False), model.state_dict()
    for name in weight_files(find):
        if (file := find(name)) is None:
            return False
        with safe_open(file, "pt") as weights:
            for key in weights.keys():  # noqa: SIM118 (it is not a dict)
                ours = state.get(key)
                if ours is None or ours.is_meta or not torch.equal(ours.cpu().float(), weights.get_tensor(key).float()):
                    return False
    return True
