"""`routes`: check the input, run the model, show the result."""

import os
from functools import partial
from pathlib import Path
from typing import Any

from hf_mod.checkpoint.configs import routed_config
from hf_mod.checkpoint.devices import dtype_name
from hf_mod.checkpoint.loading import routed_model
from hf_mod.checkpoint.names import Name, public_name
from hf_mod.checkpoint.text import check_vocabulary, load_tokenizer
from hf_mod.data.decode import open_text
from hf_mod.model.configuration_mod import MoDConfig
from hf_mod.model.errors import MoDError
from hf_mod.model.modeling_mod import MoDForCausalLM
from hf_mod.signatures import checked
from hf_mod.terminal.progress import note, track
from hf_mod.visualization.budget_passes import Stop, columns, dense_states, run_pass, slider_stops
from hf_mod.visualization.pages import check_page, write_page
from hf_mod.visualization.prompt_parts import own_answer, parts
from hf_mod.visualization.routes_terminal import print_view
from hf_mod.visualization.token_kinds import RULE, contrast, summarise
from hf_mod.visualization.token_text import split

MOST_TOKENS = 1024
MOST_CHARACTERS = 100 * MOST_TOKENS  # a longer text is refused without being read or tokenised in full


@checked
def routes(
    model: Name | MoDForCausalLM,
    text: str | os.PathLike[str],
    *,
    out: str | os.PathLike[str] | None = None,
    budget: float | None = None,
    prompt_budget: float | None = None,
    answer: str | os.PathLike[str] | None = None,
    hold_budget: bool | None = None,
    tokenizer: Any = None,
    device: str | None = None,
    dtype: str | None = None,
    engine: str | None = None,
) -> None:
    """Show what each token of a text runs and skips.

    Args:
        text: The text itself, or the `Path` of a file that holds it. At most 1,024 tokens.
        out: A new file for a self-contained HTML page. Without it, a view is printed.
        budget: Where the page's slider starts, or what the view shows. By default the model's own.
        prompt_budget: The same, with the text as a prompt and the slider over prompt budgets. The model's own applies
            unless a `budget` is given alone.
        answer: What follows a prompt, as text or a `Path`. By default the model's own greedy continuation.
    """
    if out is not None:
        check_page(Path(out))
    text = _read(text)
    config = routed_config(model, budget, prompt_budget=prompt_budget)
    prompt_budget = _prompt_budget(config, budget, prompt_budget, answer is not None)
    tokenizer, limit = load_tokenizer(model, tokenizer), min(MOST_TOKENS, config.max_position_embeddings)
    given = _read(answer) if answer else ""
    tokens, pieces = split(text + given, tokenizer, limit)
    check_vocabulary(max(token.id for token in tokens), config)

    routed = routed_model(model, budget, device, dtype, hold_budget, engine=engine)
    routed.set_prompt_budget(prompt_budget)
    spans, writes = [], prompt_budget is not None and answer is None
    if writes:
        tokens, pieces = split(text + own_answer(routed, tokenizer, text, limit), tokenizer, limit)
        check_vocabulary(max(token.id for token in tokens), config)  # its text can spell a token that it did not write
    if prompt_budget is not None:
        prompt_tokens = next((index for index, token in enumerate(tokens) if token.end > len(text)), len(tokens))
        spans = parts(routed, prompt_tokens, len(tokens))
        if not spans[0]["end"]:
            note(f"A prompt's last {config.prompt_tail} tokens run as its answer does, and this one has no more.")

    own, stops = slider_stops(routed)
    stops, ids = [own] if out is None else stops, [token.id for token in tokens]
    run = partial(run_pass, routed, ids, dense=dense_states(routed, ids))
    passes = [run(stop, spans) for stop in track(stops, "Forward passes", show=out is not None)]
    dense = passes[-1] if stops[-1].is_dense else run(Stop(1.0), [])
    view = {
        "model": public_name(routed.name_or_path) if routed.name_or_path else config.text_config.model_type,
        "dtype": dtype_name(routed.get_input_embeddings().weight.dtype),
        "layers": config.num_hidden_layers,
        "keeps_kv": config.keep_kv,
        "holds_budget": routed.config.hold_budget and not (spans and own.budget == 1),
        "has_bypass": config.bypass_rank > 0,
        "scorer": config.causal,
        "columns": columns(config),
        "pieces": pieces,
        "tokens": [{"label": token.label, "piece": token.piece, "kind": token.kind} for token in tokens],
        "parts": spans,
        "own_answer": writes,
        "rule": RULE + " Only the routed prompt is counted." * bool(spans),
        "start": stops.index(own),
        "stops": [result | summarise(tokens[: spans[0]["end"]] if spans else tokens, result) for result in passes],
        "dense": {name: dense[name] for name in ("flops", "cache_bytes")},
    }
    view["words"] = contrast(view["stops"][0]["kinds"])
    if out is None:
        print_view(view)
    else:
        write_page("routes", view, Path(out))


def _prompt_budget(config: MoDConfig, budget: float | None, asked: float | None, answered: bool) -> float | None:
    """Where the slider over prompt budgets starts. None for a view in which every token follows `budget`."""
    if config.prompt_budgets is None:
        if answered:
            raise MoDError("--answer needs a checkpoint with routers for prompts. Give the whole text as --text.")
        if not config.is_calibrated:
            raise MoDError(
                "This checkpoint was converted without calibration, so it has no routing to show. "
                "Calibrate it with: hf-mod finetune MODEL OUT --budget 0.75 --data TEXT"
            )
    if asked is not None:
        return asked
    if answered or not config.is_calibrated:
        return config.prompt_budget or 1.0
    return config.prompt_budget if budget is None else None


def _read(text: str | os.PathLike[str]) -> str:
    path = None
    if not isinstance(text, str):
        path = Path(text)
        with open_text(path) as file:
            text = file.read(MOST_CHARACTERS + 1)
    if not text.strip():
        raise MoDError(f"{path or 'The text'} is empty. Give some text to route.")
    if len(text) > MOST_CHARACTERS:
        raise MoDError(
            f"The text has over {MOST_CHARACTERS:,} characters, and routes shows at most {MOST_TOKENS:,} tokens. "
            "Give a shorter one."
        )
    try:
        text.encode()
    except UnicodeEncodeError:
        raise MoDError("The text is not valid UTF-8. Save it in a file, and give that file's name.") from None
    if path is not None:
        note(f"Read the text from the file {path}.")
    return text
