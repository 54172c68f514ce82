"""vLLM's config hook: it refuses what is not covered before any weight is read, and sets what routing needs."""

from vllm import envs
from vllm.config import CUDAGraphMode, ModelConfig, VllmConfig
from vllm.config.utils import is_runtime_default
from vllm.model_executor.models.config import VerifyAndUpdateConfig

from hf_mod.model.configuration_mod import MoDConfig
from hf_mod.model.errors import MoDError
from hf_mod.model.longrope import original_context
from hf_mod.vllm.coverage import check_checkpoint, check_settings
from hf_mod.vllm.version import logger


class StartUp(VerifyAndUpdateConfig):
    @staticmethod
    def verify_and_update_model_config(model_config: ModelConfig) -> None:
        config = model_config.hf_config
        if config.model_type != MoDConfig.model_type:
            raise MoDError(f'The config names the architecture "{model_config.architecture}", but is not hf-mod\'s.')
        if not isinstance(config, MoDConfig):  # with --trust-remote-code it is the checkpoint's own, older class
            model_config.hf_config = config = MoDConfig.from_dict(config.to_dict())
            model_config.hf_text_config = config.text_config
        check_checkpoint(config)
        if (steady := _steady_context(config)) and model_config.max_model_len > steady:
            logger.warning(
                "This model's rotary angles change past %d tokens, and vLLM keeps one set of them. So all texts get "
                "those of the longest, unless you give --max-model-len %d.",
                *[steady] * 2,
            )

    @staticmethod
    def verify_and_update_config(vllm_config: VllmConfig) -> None:
        check_settings(vllm_config.model_config.hf_config, vllm_config, envs.VLLM_USE_BREAKABLE_CUDAGRAPH)
        vllm_config.cache_config.sliding_window = None  # each layer is told its own
        compilation = vllm_config.compilation_config
        modes = CUDAGraphMode.NONE, CUDAGraphMode.FULL_DECODE_ONLY
        if is_runtime_default(compilation.cudagraph_mode):
            compilation.cudagraph_mode = modes[vllm_config.optimization_level > 0]
        elif compilation.cudagraph_mode not in modes:
            raise MoDError("The shapes of a routed prompt vary, so cudagraph_mode must be FULL_DECODE_ONLY or NONE.")


def _steady_context(config: MoDConfig) -> int | None:
    """The longest text that has the angles of a short one, if a longer one has others."""
    rope = getattr(config.text_config, "rope_parameters", None) or {}
    return config.max_position_embeddings if rope.get("rope_type") == "dynamic" else original_context(config)
