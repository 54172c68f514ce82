from typing import Annotated

from typer import Option

from hf_mod.cli import options


def command(
    model: options.Model,
    host: Annotated[str, Option(help="The address to listen on. There is no authentication.")] = "127.0.0.1",
    port: Annotated[int, Option(help="0 takes any free port.")] = 8000,
    budget: options.Budget = None,
    prompt_budget: options.PromptBudget = None,
    hold_budget: options.HoldBudget = None,
    cache_tokens: Annotated[int | None, Option(help="Tokens that all running requests share. [default: 32768]")] = None,
    device: options.Device = None,
    dtype: options.InferenceDtype = None,
    engine: options.Engine = "auto",
    quantize: options.Quantize = None,
) -> None:
    """Answer OpenAI's chat completions and completions. A request may carry its own budget and prompt_budget."""
    from hf_mod.serve import serve

    serve(
        model,
        host=host,
        port=port,
        budget=budget,
        prompt_budget=prompt_budget,
        hold_budget=hold_budget,
        cache_tokens=cache_tokens,
        device=device,
        dtype=dtype,
        engine=engine,
        quantize=quantize,
    )
