"""The vLLM plugin. vLLM calls `register` in each of its processes. `coverage` and `budgets` do not need vLLM."""

ARCHITECTURES = "AutoModelForCausalLM", "MoDForCausalLM"  # checkpoints of format 1 name the second


def register() -> None:
    from vllm import ModelRegistry

    for architecture in ARCHITECTURES:
        ModelRegistry.register_model(architecture, "hf_mod.vllm.model:MoDForCausalLM")
    try:
        from vllm.model_executor.models.config import register_model_config

        from hf_mod.vllm import admission, start_up

        admission.install()
    except (ImportError, AttributeError) as error:  # vLLM must go on serving other models
        from hf_mod.vllm import version

        version.failure = error
        return
    for architecture in ARCHITECTURES:
        register_model_config(architecture, start_up.StartUp)
