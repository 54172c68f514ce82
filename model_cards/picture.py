"""The picture of capacity by layer."""

import io
from pathlib import Path

from safetensors import safe_open
from torch import Tensor

from hf_mod.checkpoint.names import explained
from hf_mod.checkpoint.stored import in_folder, weight_files
from hf_mod.model.budgets import BudgetTable
from hf_mod.model.configuration_mod import MoDConfig
from hf_mod.model.errors import MoDError

Shares = dict[str, list[float]]  # for each kind of unit, the share of tokens that run it in each layer
PICTURE = "capacity.png"
_LOOKS = {"attention": ("Attention", "#0072b2"), "mlp": ("MLP", "#e69f00"), "block": ("Block", "#0072b2")}
_LOOKS |= {"experts": ("Picks that are real experts", "#e69f00")}


def capacities(folder: Path, config: MoDConfig, prompt: bool = False) -> Shares:
    """At the checkpoint's own budget, or at its `prompt` budget."""
    table, prefix = BudgetTable(config, prompt), "model.prompt_table." if prompt else "model.budget_table."
    stored: dict[str, Tensor] = {}
    with explained(folder):
        for file in weight_files(in_folder(folder)):
            with safe_open(folder / file, "pt") as weights:
                names = weights.keys()
                stored |= {name: weights.get_tensor(name) for name in names if name.startswith(prefix)}
    for name, empty in table.state_dict().items():
        if (tensor := stored.get(prefix + name)) is None or tensor.shape != empty.shape:
            raise MoDError(
                f"The weights of {folder} do not fit its config: {prefix}{name} is missing or has another shape."
            )
        setattr(table, name, tensor.float())
    shares = {kind: [1.0] * config.num_hidden_layers for kind in sorted(config.units)}
    settings = table(config, config.prompt_budget if prompt else config.budget)
    for unit, setting in zip(config.routed_units(), settings, strict=True):
        if setting is not None:
            shares[unit.kind][unit.layer] = setting.capacity
    return shares


def draw(panels: list[Shares], settings: list[str]) -> bytes:
    """One panel for each setting, such as "budget 0.75"."""
    from matplotlib.figure import Figure  # slow to import, and most commands draw nothing
    from matplotlib.ticker import MaxNLocator, PercentFormatter

    count = len(panels)
    figure = Figure(figsize=(8, 2.8 * count), dpi=110)
    for row, (shares, setting) in enumerate(zip(panels, settings, strict=True), 1):
        axes, width = figure.add_axes((0.09, (count - row + 0.17) / count, 0.9, 0.69 / count)), 0.8 / len(shares)
        for index, (kind, values) in enumerate(shares.items()):
            places = [layer - 0.4 + (index + 0.5) * width for layer in range(len(values))]
            axes.bar(places, values, width, label=_LOOKS[kind][0], color=_LOOKS[kind][1])
        axes.set(xlabel="Layer", ylabel="Tokens that run it", xlim=(-0.6, len(values) - 0.4), ylim=(0, 1))
        axes.set_title(f"Capacity by layer at {setting}", loc="left")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.yaxis.set_major_formatter(PercentFormatter(1))
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(loc="lower right", bbox_to_anchor=(1, 0.98), ncols=2, frameon=False)
    figure.savefig(picture := io.BytesIO(), format="png")
    return picture.getvalue()
