"""How vLLM comes to a checkpoint: what is not covered is refused before any weight is read."""

import vllm
from vllm import ModelRegistry, envs
from vllm.config import CUDAGraphMode, ModelConfig, VllmConfig
from vllm.config.utils import is_runtime_default
from vllm.model_executor.models.config import VerifyAndUpdateConfig, register_model_config
from vllm.transformers_utils.model_arch_config_convertor import (
    MODEL_ARCH_CONFIG_CONVERTORS,
    ModelArchConfigConvertorBase,
)

from hf_mod.model.configuration_mod import MoDConfig
from hf_mod.model.errors import MoDError
from hf_mod.model.longrope import original_context
from hf_mod.model.rope_scaling import context_length
from hf_mod.vllm import TESTED, logger
from hf_mod.vllm.coverage import check_checkpoint, check_settings

ARCHITECTURE = "MoDForCausalLM"


def install() -> None:
    register_model_config(ARCHITECTURE, StartUp)
    ModelRegistry.register_model(ARCHITECTURE, f"hf_mod.vllm.model:{ARCHITECTURE}")
    MODEL_ARCH_CONFIG_CONVERTORS[MoDConfig.model_type] = Convertor


class Convertor(ModelArchConfigConvertorBase):
    def get_architectures(self) -> list[str]:
        """Checkpoints name AutoModelForCausalLM, but so do other models, which must not come to this plugin."""
        self.hf_config.architectures = [ARCHITECTURE]  # vLLM's loader reads it there
        return self.hf_config.architectures

    def derive_max_model_len_and_key(self) -> tuple[int, str]:
        return context_length(self.hf_text_config), "max_position_embeddings"


class StartUp(VerifyAndUpdateConfig):
    @staticmethod
    def verify_and_update_model_config(model_config: ModelConfig) -> None:
        if vllm.__version__.partition("+")[0] != TESTED:
            logger.warning("hf-mod was tested with vLLM %s alone, and this is %s.", TESTED, vllm.__version__)
        if not isinstance(config := model_config.hf_config, MoDConfig):  # --trust-remote-code gives an older class
            model_config.hf_config = config = MoDConfig.from_dict(config.to_dict())
            model_config.hf_text_config, config.architectures = config.text_config, [ARCHITECTURE]
        check_checkpoint(config)
        steady = _steady_context(config)
        if steady is None or model_config.max_model_len <= steady:
            return
        if model_config.original_max_model_len is None:
            model_config.max_model_len = steady
        else:
            logger.warning(
                "This model's rotary angles change past %d tokens, and vLLM keeps one set of them. "
                "With this --max-model-len, short texts get those of the longest.",
                steady,
            )

    @staticmethod
    def verify_and_update_config(vllm_config: VllmConfig) -> None:
        check_settings(vllm_config.model_config.hf_config, vllm_config, envs.VLLM_USE_BREAKABLE_CUDAGRAPH)
        vllm_config.cache_config.sliding_window = None  # each layer is told its own
        compilation, modes = vllm_config.compilation_config, (CUDAGraphMode.NONE, CUDAGraphMode.FULL_DECODE_ONLY)
        if is_runtime_default(compilation.cudagraph_mode):
            compilation.cudagraph_mode = modes[vllm_config.optimization_level > 0]
        elif compilation.cudagraph_mode not in modes:
            raise MoDError("The shapes of a routed prompt vary, so cudagraph_mode must be FULL_DECODE_ONLY or NONE.")


def _steady_context(config: MoDConfig) -> int | None:
    """The longest text that has the angles of a short one, if a longer one has others."""
    rope = getattr(config.text_config, "rope_parameters", None) or {}
    return config.max_position_embeddings if rope.get("rope_type") == "dynamic" else original_context(config)
