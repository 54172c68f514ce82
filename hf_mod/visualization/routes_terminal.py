"""The view at one budget, on standard output. Colour only repeats what the characters say."""

from collections import defaultdict
from statistics import fmean
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from hf_mod.terminal.escaping import inert

SHADES = [f"black on color({colour})" for colour in (230, 194, 159, 117, 75, 33)]  # shallow to deep
RAN, SKIPPED, ALWAYS = "#", ".", "="


def print_view(view: dict[str, Any]) -> None:
    console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
    stop, dense, layers = view["stops"][view["start"]], view["dense"], view["layers"]
    parts = [(part, share) for part, share in zip(view["parts"], stop["part_shares"], strict=True) if share is not None]
    starts, routed = {part["start"]: part["name"] for part, _ in parts}, view["parts"][0]["end"] if parts else 0
    lowest, highest = stop["scale"]

    def shade(depth: float) -> str:
        return SHADES[round((len(SHADES) - 1) * min(1, (depth - lowest) / (highest - lowest)))]

    console.print(f"{inert(view['model'])}: {stop['label'].lower()}, {len(view['tokens'])} tokens, causal routing\n")
    kinds = list(dict.fromkeys(column["kind"] for column in view["columns"]))
    width = max(layers, *map(len, kinds))
    console.print(f"{RAN} ran   {SKIPPED} skipped   {ALWAYS} always runs   (layers 0 to {layers - 1}, left to right)")
    console.print(*(kind.ljust(width) for kind in kinds), "Depth Token", style="bold")
    for index, (token, depth) in enumerate(zip(view["tokens"], stop["depths"], strict=True)):
        if index in starts:
            console.print(starts[index], style="bold")
        thresholds = stop["prompt_thresholds" if index < routed else "thresholds"]
        marks = "".join(
            ALWAYS if threshold is None else RAN if ran[index] == "1" else SKIPPED
            for ran, threshold in zip(stop["ran"], thresholds, strict=True)
        )
        row = Text(" ".join(marks[start : start + layers].ljust(width) for start in range(0, len(marks), layers)))
        row.highlight_regex(f"{RAN}+", "color(33)")
        row.highlight_regex(f"[{SKIPPED}{ALWAYS}]+", "dim")
        # The token comes last, so that wide and right-to-left characters cannot move the columns.
        console.print(Text.assemble(row, " ", (f"{depth:5.1f}", shade(depth)), " ", token["label"]))

    # The map is long, so the text and the figures come after it, where they stay on the screen.
    depths = defaultdict(list)
    for token, depth in zip(view["tokens"], stop["depths"], strict=True):
        depths[token["piece"]].append(depth)
    text, headings = Text("" if parts else "\n"), {view["tokens"][at]["piece"]: name for at, name in starts.items()}
    for index, piece in enumerate(view["pieces"]):
        if index in headings:
            text.append(f"\n{headings[index]}: ", "bold")
        text.append(piece, shade(fmean(depths[index])))
    console.print(text)
    if console.color_system and not console.no_color:
        scale = [("  ", style) for style in SHADES]
        console.print(Text.assemble(f"\nDepth: {lowest:g} ", *scale, f" {highest:g} layers"))

    console.print(_kinds_table(stop), soft_wrap=False)
    console.print(f"{stop['verdict']}\n")
    console.print(view["rule"] + "\n", style="dim", soft_wrap=False)
    for part, share in parts:
        console.print(f"{part['name']}: {part['end'] - part['start']} tokens, {share:.1%} of dense FLOPs")
    for name, key, unit in ("Decoder FLOPs", "flops", "MFLOPs"), ("Cache", "cache_bytes", "MB"):
        amounts = f"{stop[key] / 1e6:,.2f} of {dense[key] / 1e6:,.2f} {unit}"
        console.print(f"{name}: {stop[key] / dense[key]:.1%} of dense ({amounts})")


def _kinds_table(stop: dict[str, Any]) -> Table:
    table = Table("Kind", "Tokens", "Mean depth", "FLOPs", "Examples, with depth", box=box.SIMPLE_HEAD)
    for column in table.columns[1:4]:
        column.justify = "right"
    for kind in stop["kinds"]:
        figures = (f"{kind['depth']:.1f}", f"{kind['share']:.0%}") if kind["count"] else ("-", "-")
        examples = "  ".join(f"{word} ({depth:.1f})" for word, depth in kind["examples"])
        table.add_row(kind["name"], str(kind["count"]), *figures, examples)
    return table
