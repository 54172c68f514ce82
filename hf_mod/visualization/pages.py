"""A self-contained HTML file, which appears whole or not at all."""

import os
from importlib.resources import files
from pathlib import Path
from typing import Any

from jinja2 import Environment, StrictUndefined

from hf_mod.checkpoint.atomic import atomic
from hf_mod.checkpoint.staging import check_free
from hf_mod.model.errors import MoDError


def check_page(out: Path) -> None:
    if os.path.isdir(out):
        raise MoDError(f"{out} is a folder. Name a new file for the page, such as {out / 'page.html'}.")
    if os.path.lexists(out):
        raise MoDError(f"{out} already exists. Choose another name for the page, or remove this file first.")
    check_free(out)


def write_page(page_name: str, view: dict[str, Any], out: Path) -> None:
    """From this folder's template of that name. Its `source(name)` is another of the folder's files, as it is."""

    def source(name: str) -> str:
        return (files("hf_mod.visualization") / name).read_text("utf-8")

    environment = Environment(autoescape=True, undefined=StrictUndefined, keep_trailing_newline=True)
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    page = environment.from_string(source(f"{page_name}.html.jinja")).render(view=view, source=source)

    out.parent.mkdir(parents=True, exist_ok=True)
    with atomic(out, replace=False) as partial:
        partial.write_text(page, "utf-8")
