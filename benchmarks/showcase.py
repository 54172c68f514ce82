"""Writes the sample answers in docs/benchmarks.md from a chat model, and the example cards in model_cards/."""

import argparse
import re
import shutil
from pathlib import Path

from dense import original

from hf_mod.checkpoint.configs import routed_config
from hf_mod.checkpoint.loading import routed_model
from hf_mod.checkpoint.recipe import FILE, current_steps, read_steps
from hf_mod.checkpoint.text import load_tokenizer
from hf_mod.generate import generate
from hf_mod.model_cards import record_evaluation, write_card
from hf_mod.model_cards.inheritance import CARD
from hf_mod.model_cards.picture import PICTURE

ROOT = Path(__file__).parents[1]
START, END = "<!-- start of the samples, which benchmarks/showcase.py writes -->", "<!-- end of the samples -->"
# The document is made up, and is not among the forms that calibration generates.
DOCUMENT = (
    "The Harrowmere Tramway opened on 3 May 1908, and ran for eleven kilometres between the harbour at Skelding "
    "and the slate quarries of Upper Tarn. Its engineer, Wilhelmina Oakeshott, chose a narrow gauge so that the "
    "line could follow the old cart road. At its busiest, in 1926, it carried 41,700 tonnes of slate. A flood "
    "swept away the viaduct at Crowfoot Beck in 1951, and the company, which was then owned by the Dunnicliffe "
    "family, did not rebuild it. One locomotive survives. It is called Perseverance, and stands in a museum."
)
QUESTIONS = (
    "Who was the engineer of the tramway?",
    "How much slate did it carry in its busiest year?",
    "Why did the line close?",
)


def _fenced(text: str) -> str:
    fence = "`" * max(3, 1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence}text\n{text}\n{fence}"


def samples(folder: Path, prompt_budget: float | None = None, new_tokens: int = 64) -> str:
    """The section, for the checkpoint's own budgets or for another prompt budget."""
    model, tokenizer = routed_model(folder, None, None, None, prompt_budget=prompt_budget), load_tokenizer(folder)
    config, dense = model.config, original(model)
    amounts = {"prompt budget": config.prompt_budget, "budget": config.budget}
    setting = " and ".join(f"{name} {value:g}" for name, value in amounts.items() if value not in (None, 1))
    steps = (step for step in read_steps(folder) if step.command in ("convert", "finetune"))
    history = "".join(f", `{step.command}` on {step.settings.get('tokens', 0):,} tokens" for step in steps)

    def answers(question: str) -> list[str]:
        prompt = f"{DOCUMENT}\n\n{question}"
        theirs, ours = (
            generate(each, prompt, tokenizer=tokenizer, max_new_tokens=new_tokens) for each in (dense, model)
        )
        name = "budget" if ours["realised_prompt_budget"] is None else "prompt budget"
        realised = f"at a realised {name} of {ours['realised_' + name.replace(' ', '_')]:.2f}"
        if ours["text"] == theirs["text"]:
            return [f"**{question}**", f"The same from both, {realised}:", _fenced(ours["text"])]
        return [f"**{question}**", "Dense:", _fenced(theirs["text"]), f"Routed, {realised}:", _fenced(ours["text"])]

    introduction = (
        f"The model is {config.source or folder.name}{history}, at {setting or 'budget 1.0'}.\n"
        f"Decoding is greedy, and stops at {new_tokens} tokens. These are all of the questions that the script asks,\n"
        "and the answers are unedited. Each question follows this made-up document in the same message."
    )
    return "\n\n".join([introduction, _fenced(DOCUMENT), *(part for each in QUESTIONS for part in answers(each))])


def card(folder: Path, data: Path, cards: Path) -> None:
    """Copy the checkpoint's card, once it has figures on `data`, to a folder that is named after the original."""
    if not any(step.command == "eval" and step.data == data.name for step in current_steps(read_steps(folder))):
        record_evaluation(folder, data)
    name = f"{Path(routed_config(folder, None).source or folder.name).name}-mod"
    write_card(folder, name)
    (cards / name).mkdir(parents=True, exist_ok=True)
    for file in (CARD, PICTURE, FILE):
        shutil.copyfile(folder / file, cards / name / file)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=Path, metavar="MODEL", help="the chat model for the sample answers")
    parser.add_argument("--prompt-budget", type=float, help="for the samples; the checkpoint's by default")
    parser.add_argument("--new-tokens", type=int, default=64)
    parser.add_argument("--cards", type=Path, nargs="+", default=[], metavar="MODEL")
    parser.add_argument("--data", type=Path, help="what the cards' figures are measured on: wiki.test.raw")
    parser.add_argument("--root", type=Path, default=ROOT, help="where docs/ and model_cards/ are")
    options = parser.parse_args()
    if not (options.samples or options.cards) or bool(options.cards) != bool(options.data):
        parser.error("give --samples, or --cards with --data")
    if options.samples:
        page = options.root / "docs" / "benchmarks.md"
        before, rest = page.read_text("utf-8").split(START)
        after = rest.rpartition(END)[2]
        section = samples(options.samples, options.prompt_budget, options.new_tokens)
        page.write_text(f"{before}{START}\n\n{section}\n\n{END}{after}", "utf-8")
    for folder in options.cards:
        card(folder, options.data, options.root / "model_cards")


if __name__ == "__main__":
    main()
