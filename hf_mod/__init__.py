"""Mixture-of-Depths for Hugging Face Transformers. Importing this package registers its Auto classes."""

from pathlib import Path as _Path

from transformers import AutoConfig, AutoModel, AutoModelForCausalLM

from hf_mod import engines as _engines  # noqa: F401 (it registers them)
from hf_mod.block import MixtureOfDepthsBlock
from hf_mod.model.configuration_mod import MoDConfig
from hf_mod.model.errors import MoDError
from hf_mod.model.modeling_mod import MoDForCausalLM, MoDModel

__all__ = ["MixtureOfDepthsBlock", "MoDConfig", "MoDError", "MoDForCausalLM", "MoDModel"]

# In a checkout, convert/, finetune/ and model_cards/ lie beside this folder. The wheel has them inside it.
_root = _Path(__file__).parent.parent
if (_root / "pyproject.toml").is_file() and not (_root / "hf_mod" / "convert").is_dir():
    __path__.append(str(_root))

AutoConfig.register(MoDConfig.model_type, MoDConfig, exist_ok=True)
AutoModel.register(MoDConfig, MoDModel, exist_ok=True)
AutoModelForCausalLM.register(MoDConfig, MoDForCausalLM, exist_ok=True)
