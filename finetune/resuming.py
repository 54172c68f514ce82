"""Whether a run may start or go on: a resumed run must be the run that was saved."""

import hashlib
import json
from typing import Any

from hf_mod.checkpoint.configs import read_config
from hf_mod.checkpoint.names import Name
from hf_mod.checkpoint.stored import digest, stored_tensors
from hf_mod.finetune.settings import ABOUT, Settings, flag
from hf_mod.finetune.state import ResumeError, RunFolder
from hf_mod.model.errors import MoDError


def saved_metadata(folder: RunFolder, resume: bool) -> dict[str, Any] | None:
    """That of the checkpoint to go on from, or None to start at the first step."""
    if folder.is_foreign():
        raise MoDError(f"{folder.path} is in the way: a run keeps its state there. Move it, or choose another output.")
    if resume and not folder.path.exists():
        raise MoDError(f"There is no run to resume: {folder.path} does not exist. Leave out --resume to start one.")
    metadata = folder.metadata()
    if metadata is not None and not resume:
        raise MoDError(
            f"{folder.path} holds an unfinished run, at step {metadata['step']}. "
            "Add --resume to go on with it, or remove that folder to start again."
        )
    if metadata is not None:  # the default share depends on the run's length, and state of version 1 has none
        metadata["chosen"]["mix"] = metadata["settings"].setdefault(
            "mix", 0.0 if metadata["settings"]["data"] else None
        )
        metadata["chosen"]["eval_windows"] = metadata["settings"]["eval_windows"]  # its default follows the length too
    return metadata


def model_fingerprint(model: Name, weights: bool = True) -> str:
    """Of the config and the weights, wherever they are kept."""
    config = {key: value for key, value in read_config(model).items() if not key.startswith(("_", "transformers"))}
    parts = [json.dumps(config, sort_keys=True)]
    parts += [name + digest(tensor) for name, tensor in (stored_tensors(str(model)) if weights else ())]
    return hashlib.sha256("".join(sorted(parts)).encode()).hexdigest()


def check_same_settings(metadata: dict[str, Any], settings: Settings) -> None:
    for name in (name for name, about in ABOUT.items() if about.fixed):
        if (saved := metadata["settings"].get(name, getattr(Settings, name))) != getattr(settings, name):
            raise MoDError(f"The run was started with {flag(name)} {saved}, so it cannot be resumed with another.")


def check_same(metadata: dict[str, Any], identity: dict[str, Any]) -> None:
    complaints = {
        "model": "The run was started on another model. Resume it with the same MODEL.",
        "teacher": "The run was started with another dense model as its teacher. Give the same --reference.",
        "data": "The run was started on other data. Resume it with the same text and tokenizer.",
        "windows_per_step": (
            f"The run has {metadata['identity']['windows_per_step']} windows in a step. "
            "--batch-size, --accumulate and the number of processes must multiply to that."
        ),
    }
    for name, value in identity.items():
        if metadata["identity"][name] != value:
            raise ResumeError(complaints[name])
