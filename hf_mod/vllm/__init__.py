"""The vLLM plugin. vLLM calls `register` in each of its processes. `coverage` and `budgets` do not need vLLM."""

import logging

TESTED = "0.36.0"  # the plugin uses parts of vLLM that are no public API
logger = logging.getLogger("vllm.hf_mod")  # under vLLM's own, whose handlers it shares


def register() -> None:
    import vllm

    try:
        from hf_mod.vllm import admission, start_up

        admission.install()
        start_up.install()
    except (ImportError, AttributeError) as error:  # vLLM must go on serving other models
        message = "hf-mod's checkpoints will not load in vLLM %s (%s). They do in vLLM %s."
        logger.warning(message, vllm.__version__, error, TESTED)
