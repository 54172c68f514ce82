"""What a fine-tuning run needs, in each of its processes."""

import os

from hf_mod.calibration import resource_estimate
from hf_mod.calibration.forecast import DISK_RATE, Forecast, Sizes
from hf_mod.calibration.sampling import default_tokens
from hf_mod.calibration.thresholds import CAPACITY_TOKENS
from hf_mod.finetune.loop import training_flops
from hf_mod.finetune.objective import LOGIT_ROWS
from hf_mod.finetune.settings import Settings
from hf_mod.finetune.texts import most_windows, resolve_mix

THRESHOLD_TOKENS = 32_768  # at most; a short run uses no more than it trains on


def training(sizes: Sizes, settings: Settings, missing: list[bool], has_teacher: bool, shards: int) -> Forecast:
    """`missing` has the sets of routers to calibrate first. The weights are split into so many `shards`."""
    config, length = sizes.config, settings.length or 0
    own, processes = settings.windows_per_process * length, int(os.environ.get("WORLD_SIZE", 1))
    whole, distils = settings.train == "all", settings.has_original(config) and settings.lm_weight != 1
    scored = own * (0.3 if settings.prompts == (True,) else 1)
    step = sizes.passes(own * (2.4 + whole + distils), scored * (2 + whole + distils))
    limits = [settings.steps, settings.max_minutes and 60 * settings.max_minutes / step]
    limits += [settings.max_flops and settings.max_flops / (training_flops(config) * own * processes)]
    steps = min(limit for limit in limits if limit)
    windows = round(steps * settings.windows_per_process * processes)

    mix = 1.0 if settings.data is None else resolve_mix(settings, config, windows) or 0.0
    sampling = resource_estimate.to_sample(sizes, min(mix * windows, most_windows(settings)) * length)
    fitting = resource_estimate.Need(0, 0, [])
    if missing:
        fitting = resource_estimate.to_calibrate(sizes, default_tokens(config), dict.fromkeys(missing, 0.75), 0)
    scoring = resource_estimate.to_score(sizes, settings.eval_windows * length)
    checks = scoring[0][1] * (steps // settings.eval_every if settings.eval_every else 0)
    phases = [*sampling.phases, *fitting.phases, *scoring * (not settings.from_scratch)]
    phases += [("Training", steps * step + checks)]
    text = max(4096, min(windows * length, THRESHOLD_TOKENS))
    for _ in settings.prompts:
        phases += [("Reading capacities", sizes.passes(3 * 0.7 * min(text, CAPACITY_TOKENS)))]
        phases += resource_estimate.to_set_thresholds(sizes, text, 0.7)

    routing = sizes.routing * len(settings.prompts)
    lora = 4 * 20 * (settings.lora_rank or 0) * sizes.width * sizes.depth
    trained = routing + lora + whole * 4 * sizes.parameters
    result = routing + lora + (0 if settings.adapter else 4 * sizes.parameters if whole else sizes.stored)
    phases += [*scoring, ("Writing", 3 * result / DISK_RATE)]
    weights = sizes.weights * (has_teacher + (not whole)) + 4 * trained + 2 * routing  # with gradients and moments
    layers = 2 if settings.gradient_checkpointing else sizes.depth
    activations = settings.batch_size * length * layers * sizes.token_activations + 24 * LOGIT_ROWS * config.vocab_size
    memory = weights / shards + max(activations, sampling.memory, fitting.memory, sizes.loading)
    kept = 2 * (settings.keep == "best")  # and two checkpoints, each with Adam's moments, while one replaces the other
    return Forecast(
        sizes.device, memory, max(fitting.disk, (kept + 3) * trained + max(3 * trained, result)), result, phases
    )
