"""The memory and disk that a fine-tuning run needs, in each of its processes."""

from hf_mod.calibration.resource_check import Resources
from hf_mod.calibration.resource_estimate import Sizes, to_calibrate, to_sample
from hf_mod.calibration.sampling import default_tokens
from hf_mod.finetune.objective import LOGIT_ROWS
from hf_mod.finetune.settings import Settings
from hf_mod.finetune.texts import most_windows, resolve_mix

WINDOW_BYTES = 64  # for each token of a step's windows, which are gathered before it starts


def training(sizes: Sizes, settings: Settings, missing: list[bool], has_teacher: bool, shards: int) -> Resources:
    """`missing` has the sets of routers to calibrate first. The weights are split into so many `shards`."""
    config, length, whole = sizes.config, settings.length or 0, settings.train == "all"
    windows = settings.steps * settings.windows_per_process if settings.steps else 0
    mix = 1.0 if settings.data is None else resolve_mix(settings, config, windows) or 0.0
    most = most_windows(settings)
    sampling = to_sample(sizes, min(mix * (windows or most), most) * length)
    fitting, spilled = to_calibrate(sizes, default_tokens(config), len(missing)) if missing else (0, 0)

    routing = sizes.routing * len(settings.prompts)
    lora = 4 * 20 * (settings.lora_rank or 0) * sizes.width * sizes.depth
    trained = routing + lora + whole * 4 * sizes.parameters
    result = routing + lora + (0 if settings.adapter else 4 * sizes.parameters if whole else sizes.stored)
    weights = sizes.weights * (has_teacher + (not whole)) + 4 * trained + 2 * routing  # with gradients and moments
    layers = 2 if settings.gradient_checkpointing else sizes.depth
    activations = settings.batch_size * length * layers * sizes.token_activations + 24 * LOGIT_ROWS * config.vocab_size
    step_text = WINDOW_BYTES * settings.windows_per_process * length
    memory = weights / shards + step_text + max(activations, sampling, fitting, sizes.loading)
    kept = 2 * (settings.keep == "best")  # and two checkpoints, each with Adam's moments, while one replaces the other
    return Resources(sizes.device, memory, max(spilled, (kept + 3) * trained + max(3 * trained, result)), result)
