"""`push_to_hub` for a routed model."""

import warnings
from typing import Any


class PushingMixin:
    """Goes before `PreTrainedModel` among a model's bases."""

    def push_to_hub(self, repo_id: str, *, tokenizer: Any = None, **options: Any) -> Any:
        """Upload the model with its code, tokenizer and card. Takes the arguments of Transformers' own method.

        Args:
            tokenizer: In place of the one that was saved with the model.
        """
        model: Any = self
        if not getattr(model, "_hf_peft_config_loaded", False):  # or else only the adapter is saved
            try:  # this file travels with checkpoints, and the package does not
                from hf_mod.hub.in_memory import push_model
            except ImportError:
                warnings.warn("Without the hf-mod package, no card, recipe or licence file is pushed.", stacklevel=2)
            else:
                return push_model(model, repo_id, tokenizer=tokenizer, **options)
            tokenizer = _saved_tokenizer(model) if tokenizer is None else tokenizer
        commit = super().push_to_hub(repo_id, **options)  # type: ignore[misc]
        if tokenizer is not None:
            revision = commit.pr_revision or options.get("revision")
            tokenizer.push_to_hub(commit.repo_url.repo_id, token=options.get("token"), revision=revision)
        return commit


def _saved_tokenizer(model: Any) -> Any:
    from transformers import AutoTokenizer
    from transformers.utils import cached_file

    try:
        if model.name_or_path and cached_file(model.name_or_path, "tokenizer_config.json"):
            return AutoTokenizer.from_pretrained(model.name_or_path, config=model.config, trust_remote_code=False)
    except (OSError, ValueError):
        pass
    warnings.warn("No tokenizer was found with this model. Pass one as tokenizer=.", stacklevel=3)
    return None
