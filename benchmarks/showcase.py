"""Writes docs/samples.md from a chat model, and the example cards in model_cards/ from any checkpoints."""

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
# The documents are made up, and are not among the forms that calibration generates.
DOCUMENTS = {
    "A history": (
        "The Harrowmere Tramway opened on 3 May 1908, and ran for eleven kilometres between the harbour at Skelding "
        "and the slate quarries of Upper Tarn. Its engineer, Wilhelmina Oakeshott, chose a narrow gauge so that the "
        "line could follow the old cart road. At its busiest, in 1926, it carried 41,700 tonnes of slate. A flood "
        "swept away the viaduct at Crowfoot Beck in 1951, and the company, which was then owned by the Dunnicliffe "
        "family, did not rebuild it. One locomotive survives. It is called Perseverance, and stands in a museum.",
        "Who was the engineer of the tramway?",
        "How much slate did it carry in its busiest year?",
        "Why did the line close?",
    ),
    "A support ticket": (
        "Ticket 58213, opened by Tobias Renquist of Halden Optics.\nSince the update to version 4.12.7, exports to PDF "
        "fail with the message E_FONT_CACHE. It happens on the two machines in the Bergen office, but not in Oslo. "
        "Clearing the cache did not help.\nReply from Mei-Ling Abara: The update needs write access to the folder "
        "/var/lib/prism/fonts. Please grant it, and restart the service. A fix is planned for 14 October.",
        "Which error message does the customer see?",
        "Which folder needs write access?",
        "Summarise the ticket in one sentence.",
    ),
    "Some code": (
        "RETRY_LIMIT = 7\nBACKOFF_SECONDS = 2.5\n\n\ndef fetch_manifest(session, shard_id):\n"
        "    for attempt in range(RETRY_LIMIT):\n        reply = session.get(f'/shards/{shard_id}/manifest')\n"
        "        if reply.status_code == 200:\n            return parse_manifest(reply.text)\n"
        "        time.sleep(BACKOFF_SECONDS * attempt)\n    raise ShardUnavailable(shard_id)",
        "Which exception does this function raise when it gives up?",
        "How many times does it try?",
    ),
}
QUESTIONS = (
    "What is the capital of Australia?",
    "Explain in two sentences why the sky is blue.",
    "Write a Python function that reverses a string.",
    "Tom has 3 boxes with 4 apples in each. How many apples does he have?",
)


def _fenced(text: str) -> str:
    fence = "`" * max(3, 1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence}text\n{text}\n{fence}"


def samples(folder: Path, prompt_budget: float | None = None, new_tokens: int = 64) -> str:
    """The page, for the checkpoint's own budgets or for another prompt budget."""
    model, tokenizer = routed_model(folder, None, None, None, prompt_budget=prompt_budget), load_tokenizer(folder)
    config, dense = model.config, original(model)
    amounts = {"prompt budget": config.prompt_budget, "budget": config.budget}
    setting = " and ".join(f"{name} {value:g}" for name, value in amounts.items() if value not in (None, 1))
    steps = (step for step in read_steps(folder) if step.command in ("convert", "finetune"))
    history = "".join(f", `{step.command}` on {step.settings.get('tokens', 0):,} tokens" for step in steps)

    def answers(heading: str, prompt: str) -> list[str]:
        theirs, ours = (
            generate(each, prompt, tokenizer=tokenizer, max_new_tokens=new_tokens) for each in (dense, model)
        )
        name = "budget" if ours["realised_prompt_budget"] is None else "prompt budget"
        realised = f"at a realised {name} of {ours['realised_' + name.replace(' ', '_')]:.2f}"
        if ours["text"] == theirs["text"]:
            return [f"### {heading}", f"The same from both, {realised}:", _fenced(ours["text"])]
        return [f"### {heading}", "Dense:", _fenced(theirs["text"]), f"Routed, {realised}:", _fenced(ours["text"])]

    page = [
        "# Sample answers",
        f"The model is {config.source or folder.name}{history}, at {setting or 'budget 1.0'}.\n"
        f"Decoding is greedy, and stops at {new_tokens} tokens. These are all of the questions that "
        "`benchmarks/showcase.py` asks,\nand the answers are unedited. Each question about a document follows it in "
        "the same message.",
    ]
    for title, (document, *questions) in DOCUMENTS.items():
        page += [f"## {title}", _fenced(document)]
        page += [part for question in questions for part in answers(question, f"{document}\n\n{question}")]
    page += ["## Without a document", *(part for question in QUESTIONS for part in answers(question, question))]
    return "\n\n".join(page) + "\n"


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
    parser.add_argument("--samples", type=Path, metavar="MODEL", help="the chat model for docs/samples.md")
    parser.add_argument("--prompt-budget", type=float, help="for the samples; the checkpoint's by default")
    parser.add_argument("--new-tokens", type=int, default=64)
    parser.add_argument("--cards", type=Path, nargs="+", default=[], metavar="MODEL")
    parser.add_argument("--data", type=Path, help="what the cards' figures are measured on: wiki.test.raw")
    parser.add_argument("--root", type=Path, default=ROOT, help="where docs/ and model_cards/ are")
    options = parser.parse_args()
    if not (options.samples or options.cards) or bool(options.cards) != bool(options.data):
        parser.error("give --samples, or --cards with --data")
    if options.samples:
        page = samples(options.samples, options.prompt_budget, options.new_tokens)
        (options.root / "docs").mkdir(parents=True, exist_ok=True)
        (options.root / "docs" / "samples.md").write_text(page, "utf-8")
    for folder in options.cards:
        card(folder, options.data, options.root / "model_cards")


if __name__ == "__main__":
    main()
