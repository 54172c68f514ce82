"""From a checkpoint's folder to its README.md."""

import json
import re
from collections.abc import Sequence
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import Any

from jinja2 import Environment, StrictUndefined, Template

from hf_mod.checkpoint.atomic import replace_file
from hf_mod.checkpoint.configs import adapter_base, routed_config
from hf_mod.checkpoint.names import Name, public_name
from hf_mod.checkpoint.recipe import SAMPLED, Step, current_steps, read_steps
from hf_mod.model.configuration_mod import AUTO, MoDConfig
from hf_mod.model.errors import MoDError
from hf_mod.model.versions import LOWEST
from hf_mod.model_cards.commands import commands
from hf_mod.model_cards.edits import merge
from hf_mod.model_cards.inheritance import CARD, LICENCES, Parent, read_card
from hf_mod.model_cards.picture import PICTURE, capacities, draw
from hf_mod.terminal.budgets import spelt
from hf_mod.vllm.coverage import why_not_loaded

METADATA = {"library_name": "transformers", "pipeline_tag": "text-generation", "tags": ["mixture-of-depths", "hf-mod"]}


def write_card(model: Name, name: str | None = None) -> None:
    """Write the README.md and picture of a converted model's folder, keeping what was added to the card that it has.

    Args:
        model: The folder.
        name: What the card's examples load. The folder's name by default.
    """
    folder = local_folder(model)
    card = Card(folder)
    if card.picture is None:
        (folder / PICTURE).unlink(missing_ok=True)
    else:
        replace_file(folder / PICTURE, card.picture)
    replace_file(folder / CARD, card.render(name or public_name(folder)).encode())


def local_folder(model: Name) -> Path:
    if not Path(model).is_dir():
        raise MoDError(f"There is no folder {model}. For a model on the Hub: hf download REPO_ID --local-dir FOLDER")
    return Path(model)


def dense_parent(config: MoDConfig) -> Parent:
    """The source, as far as the config tells. A name without an owner could be a folder's, so it is not looked up."""
    return Parent(config.source if config.source and "/" in config.source else "")


class Card:
    """What there is to say about the checkpoint in a folder."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.config, self.steps = folder, routed_config(folder, None), read_steps(folder)
        self.budget = self.config.target_budget(self.config.budget)
        self.base = adapter_base(folder)
        self.picture = None if self.base else self._picture()
        origin = self.steps[0].origin if self.steps else None
        self.origin = dense_parent(self.config).metadata() if origin is None else origin

    def _picture(self) -> bytes | None:
        config, panels = self.config, {}
        if config.prompt_budget not in (None, 1, AUTO):
            panels[f"prompt budget {config.prompt_budget:g}"] = capacities(self.folder, config, prompt=True)
        if config.budget != 1:
            panels[f"budget {self.budget:g}"] = capacities(self.folder, config)
        return draw(list(panels.values()), list(panels)) if panels else None

    def _question_check(self) -> dict[str, Any] | None:
        """Conversion's check of question routing, unless the weights may have changed since."""
        for step in reversed(self.steps if self.config.skim_layers else ()):
            if step.command == "python" or "question_routing" in step.checks:
                return step.checks.get("question_routing")
        return None

    def render(self, name: str, revision: str | None = None, others: Sequence[str] = ()) -> str:
        """The card of the model `name`, with what was added to the `others` and to the folder's own."""
        source = self.config.source and public_name(self.config.source)
        made_by = [(step.command, step.seconds) for step in self.steps if step.command != "eval"]  # all but unique
        text = _template().render(
            config=self.config,
            chats=(self.folder / "chat_template.jinja").is_file(),
            lowest=LOWEST,
            budget=self.budget,
            source=source,
            from_scratch=self.config.from_scratch or any(step.settings.get("from_scratch") for step in self.steps),
            adapter_of=self.base and public_name(self.base),
            origin=self.origin,
            adapter_merged=any(step.checks.get("adapter_merged") for step in self.steps),
            licences=[file for file in LICENCES if (self.folder / file).is_file()],
            picture=self.picture and PICTURE,
            arguments=json.dumps(name, ensure_ascii=False) + (f", revision={json.dumps(revision)}" if revision else ""),
            measurements=[_measurement(step, self.steps) for step in current_steps(self.steps) if step.results],
            check=self._question_check(),
            not_skimmed=self.steps[0].checks.get("not_skimmed") if self.steps else None,
            in_vllm=not (self.base or why_not_loaded(self.config)),
            commands=commands(self.steps, source),
        )
        return merge(
            METADATA | self.origin | ({"library_name": "peft"} if self.base else {}),
            text,
            [*others, read_card(self.folder / CARD)],
            repr(made_by) if others and made_by else None,
        )


def _measurement(step: Step, steps: list[Step]) -> dict[str, Any]:
    fitted_on = {other.data for other in steps if other.command != "eval"}
    metadata = {
        "held_out": None,
        "reference": None,
        "sampled": step.data == SAMPLED,
        "fitted_on": step.data in fitted_on,
    }
    metadata |= dict.fromkeys(("prompt_budget", "realised_prompt_budget", "kinds"))  # which format 1 does not record
    return metadata | (step.results or {}) | {"data": step.data}


def _line(value: object) -> str:
    """With line breaks and other control characters spelt out."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in str(value))


def _text(value: object) -> str:
    return re.sub(r"([\\`*_\[\]<>&|~$#!@:])", r"\\\1", _line(value))


def _code(value: object) -> str:
    text = _line(value)
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence} {text} {fence}" if "`" in text else f"`{text}`"


@cache
def _template() -> Template:
    environment = Environment(trim_blocks=True, lstrip_blocks=True, undefined=StrictUndefined)
    environment.filters |= {"line": _line, "text": _text, "code": _code, "spelt": spelt}
    return environment.from_string(files("hf_mod.model_cards").joinpath("card.md.jinja").read_text("utf-8"))
