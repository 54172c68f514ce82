"""Importing this registers the Auto classes, the engines and continuous batching."""

from transformers import AutoConfig, AutoModel, AutoModelForCausalLM

from hf_mod import engines  # noqa: F401 (it registers them)
from hf_mod.model.configuration_mod import MoDConfig
from hf_mod.model.modeling_mod import MoDForCausalLM, MoDModel
from hf_mod.runtime.manager import Manager

AutoConfig.register(MoDConfig.model_type, MoDConfig, exist_ok=True)
AutoModel.register(MoDConfig, MoDModel, exist_ok=True)
AutoModelForCausalLM.register(MoDConfig, MoDForCausalLM, exist_ok=True)
MoDForCausalLM._batching_manager = Manager
