"""Install hf-mod, then route a small chat model's prompts, and train, measure and ask it.

It needs no data set, token or GPU. The text is Python's own documentation, with every fifth topic held out. Finished
checkpoints are kept, so an interrupted run goes on from the last one.
"""

import argparse
import runpy
import shlex
import subprocess
import sys
import time
from pathlib import Path
from pydoc_data.topics import topics

ROOT = Path(__file__).resolve().parent.parent
PROMPT = (
    "The Harrowmere Tramway opened in 1908, and ran from the harbour at Skelding to the quarries of Upper Tarn. "
    "Its engineer, Wilhelmina Oakeshott, chose a narrow gauge so that the line could follow the old cart road. "
    "A flood swept away its viaduct in 1951, and the company did not rebuild it. One locomotive survives. "
    "It stands in a museum near the old harbour station.\n\nWho was the engineer of the tramway?"
)


def write_text(train: Path, held_out: Path) -> None:
    """Topics repeat one another, so a paragraph goes only to the first topic that has it."""
    seen: set[str] = set()
    parts: dict[Path, list[str]] = {train: [], held_out: []}
    for number, name in enumerate(sorted(topics)):
        for paragraph in topics[name].split("\n\n"):
            if paragraph.strip() not in seen:
                seen.add(paragraph.strip())
                parts[held_out if number % 5 == 4 else train].append(paragraph)
    for file, paragraphs in parts.items():
        file.write_text("\n\n".join(paragraphs), "utf-8")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a Hub id or folder")
    parser.add_argument("--out", type=Path, default=Path("runs/first"), help="where text and checkpoints go")
    parser.add_argument("--no-install", action="store_true", help="use this Python, which has hf-mod already")
    options = parser.parse_args()
    python = sys.executable if options.no_install else runpy.run_path(str(ROOT / ".ci" / "install.py"))["install"]()

    def run(*arguments: object) -> None:
        words = [str(argument) for argument in arguments]
        print(f"\n$ hf-mod {shlex.join(words)}", flush=True)
        if status := subprocess.run([python, "-m", "hf_mod", *words]).returncode:
            sys.exit(status)

    started, out = time.monotonic(), options.out
    train, held_out, converted, tuned = (out / name for name in ("train.txt", "held-out.txt", "converted", "tuned"))
    note = out / "model.txt"
    if converted.exists() and note.exists() and note.read_text("utf-8") != options.model:
        sys.exit(f"error: {out} holds a run of {note.read_text('utf-8')}. Choose another --out.")
    out.mkdir(parents=True, exist_ok=True)
    note.write_text(options.model, "utf-8")
    write_text(train, held_out)
    if not converted.exists():
        run("convert", options.model, converted, "--data", train, "--prompt-budget", 0.625, "--tokens", 8192)
    if not tuned.exists():
        resume = ["--resume"] * (out / "tuned.training").exists()
        run("finetune", converted, tuned, "--data", train, "--steps", 24, *resume)
    run("eval", tuned, "--data", held_out, "--windows", 8)
    run("bench", tuned, "--data", held_out, "--new-tokens", 32, "--runs", 3, "--no-stock")
    run("generate", tuned, PROMPT, "--max-new-tokens", 48)
    print(f"\nDone in {(time.monotonic() - started) / 60:.1f} minutes. The routed model is in {tuned}.")


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:
        sys.exit(130)
