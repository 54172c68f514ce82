"""What holding an answer to a JSON schema adds to a decode step.

Each round writes an answer under the grammar, and then as many tokens without one, in the same runtime. Speculation is
off, so that each step gives one token.
"""

import argparse
import statistics
import time

from results import markdown

from hf_mod.chat.template import ChatTemplate
from hf_mod.checkpoint.loading import routed_model
from hf_mod.checkpoint.text import load_tokenizer
from hf_mod.runtime.runtime import Runtime
from hf_mod.runtime.sampler import SamplingParams
from hf_mod.serve.grammar import GrammarCompiler

REQUEST = "Describe three harbours as JSON, each with its name, its depth in metres, and a sentence about it."
_FIELDS = {"name": {"type": "string"}, "depth": {"type": "integer"}, "about": {"type": "string"}}
_HARBOUR = {"type": "object", "properties": _FIELDS, "required": list(_FIELDS), "additionalProperties": False}
SCHEMA = {"type": "array", "items": _HARBOUR, "minItems": 3}


def step_seconds(runtime: Runtime, prompt: list[int], settings: list[SamplingParams]) -> tuple[float, int]:
    """The mean of the steps after the first token, and the tokens of the shortest answer."""
    sequences = [runtime.sequence(prompt, params) for params in settings]
    for sequence in sequences:
        runtime.submit(sequence)
    while not all(sequence.answer_ids for sequence in sequences):
        runtime.step()
    started, steps = time.perf_counter(), runtime.steps
    while not any(sequence.finish_reason for sequence in sequences):
        runtime.step()
    seconds = (time.perf_counter() - started) / (runtime.steps - steps)
    for sequence in sequences:
        runtime.cancel(sequence)
        if sequence.error:
            raise sequence.error
    return seconds, min(len(sequence.answer_ids) for sequence in sequences)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 8], help="answers that are written at once")
    parser.add_argument("--new-tokens", type=int, default=48)
    parser.add_argument("--rounds", type=int, default=7)
    arguments = parser.parse_args()
    model, tokenizer = routed_model(arguments.model, None, None, None), load_tokenizer(arguments.model)
    runtime, template, size = (
        Runtime(model, tokenizer, speculate="off"),
        ChatTemplate(tokenizer),
        model.config.vocab_size,
    )
    runtime.warm_up()
    compiler = GrammarCompiler(tokenizer, size, template.end_tokens(True, size))
    prompt, rows = template.encode([{"role": "user", "content": REQUEST}]), []
    for batch in arguments.batches:
        rounds = []
        for _ in range(arguments.rounds):
            held = [SamplingParams(arguments.new_tokens, constraint=compiler.compile(SCHEMA)) for _ in range(batch)]
            with_grammar, tokens = step_seconds(runtime, prompt, held)
            without, _ = step_seconds(runtime, prompt, [SamplingParams(tokens, ignore_eos=True)] * batch)
            rounds.append((1000 * without, 1000 * with_grammar, with_grammar / without))
        free, held_ms, ratio = map(statistics.median, zip(*rounds, strict=True))
        spread = f"{min(each[2] for each in rounds):.2f} to {max(each[2] for each in rounds):.2f}"
        rows.append([batch, f"{free:.1f}", f"{held_ms:.1f}", f"{ratio:.2f}", spread])
    print(markdown(["Answers at once", "Free step, ms", "With a grammar, ms", "Median ratio", "Range"], rows))


if __name__ == "__main__":
    main()
