from hf_mod.cli import options
from hf_mod.cli.tables import say


def command(model: options.Model, out: options.Out) -> None:
    """Write the plain dense model, with any training of its backbone. It loads with stock Transformers."""
    from hf_mod.export import export

    export(model, out)
    say(f"Wrote {out}.")
