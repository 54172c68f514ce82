import os
import re
from pathlib import Path
from typing import Annotated

from typer import Option

from hf_mod.cli import options
from hf_mod.cli.tables import say
from hf_mod.model.errors import MoDError


def _text_or_file(text: str) -> str | Path:
    if os.path.isfile(text):
        return Path(text)
    if re.fullmatch(r"\S+\.(txt|md)", text):
        raise MoDError(f"There is no file {text}. Give a file that exists, or the text itself.")
    return text


def command(
    model: options.Model,
    text: Annotated[
        str, Option(help="The text itself, or a file that holds it. At most 1,024 tokens; 16,384 to skim.")
    ],
    out: Annotated[
        str | None, Option(metavar="PAGE.html", help="A new file for the page. [default: a view in the terminal]")
    ] = None,
    budget: options.Budget = None,
    prompt_budget: options.PromptBudget = None,
    answer: Annotated[
        str | None, Option(help="With a prompt budget, what follows the text, or its file. [default: the model's own]")
    ] = None,
    hold_budget: options.HoldBudget = None,
    device: options.Device = None,
    dtype: options.InferenceDtype = None,
    engine: options.Engine = "auto",
) -> None:
    """Show which layers each token of a text runs, as a web page or in the terminal."""
    from hf_mod.routes import routes

    routes(
        model,
        _text_or_file(text),
        out=out,
        budget=budget,
        prompt_budget=prompt_budget,
        answer=answer and _text_or_file(answer),
        hold_budget=hold_budget,
        device=device,
        dtype=dtype,
        engine=engine,
    )
    if out is not None:
        say(f"Wrote {out}. Open it in a browser.")
