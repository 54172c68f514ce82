"""Mixture-of-Depths for Hugging Face Transformers. Importing this package registers its Auto classes."""

import sys as _sys
from pathlib import Path as _Path

__all__ = ["MixtureOfDepthsBlock", "MoDConfig", "MoDError", "MoDForCausalLM", "MoDModel"]

# In a checkout, convert/, finetune/ and model_cards/ lie beside this folder. The wheel has them inside it.
_root = _Path(__file__).parent.parent
if (_root / "pyproject.toml").is_file() and not (_root / "hf_mod" / "convert").is_dir():
    __path__.append(str(_root))


def _started_as_command() -> bool:
    """Whether this process is `hf-mod` or `python -m hf_mod`, which import PyTorch only once their flags are parsed."""
    if _sys.argv[:1] == ["-m"]:  # so it is while Python looks for the module, whose name only `orig_argv` has
        return _sys.orig_argv[-len(_sys.argv)] in ("hf_mod", "hf_mod.finetune")
    return any(_Path(program).name in ("hf-mod", "hf-mod.exe") for program in _sys.argv[:1])


if not _started_as_command():
    from hf_mod import registration as _registration  # noqa: F401
    from hf_mod.block import MixtureOfDepthsBlock
    from hf_mod.model.configuration_mod import MoDConfig
    from hf_mod.model.errors import MoDError
    from hf_mod.model.modeling_mod import MoDForCausalLM, MoDModel
