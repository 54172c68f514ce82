"""The `hf-mod` command. Each verb is a thin shell over the function of the same name."""

import signal
import sys
from collections.abc import Sequence
from typing import NoReturn

import torch
import transformers
import typer
from safetensors import SafetensorError

from hf_mod.cli import bench, convert, evaluate, finetune, generate, push, routes
from hf_mod.model.errors import MoDError

app = typer.Typer(
    help="Mixture-of-Depths for Hugging Face Transformers.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command("convert")(convert.command)
app.command("finetune")(finetune.command)
app.command("eval")(evaluate.command)
app.command("bench")(bench.command)
app.command("generate")(generate.command)
app.command("routes")(routes.command)
app.command("push")(push.command)


def _fail(message: object, status: int = 1) -> NoReturn:
    print(f"error: {' '.join(str(message).split())}", file=sys.stderr)
    sys.exit(status)


def main(arguments: Sequence[str] | None = None) -> None:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)  # unwind, so that partial output is removed
    try:
        status = app(arguments, prog_name="hf-mod", standalone_mode=False)
    except MoDError as error:
        _fail(error)
    except (OSError, SafetensorError) as error:
        _fail(error)
    except torch.OutOfMemoryError:
        _fail("The device ran out of memory. Try --dtype bfloat16, or a smaller size.")
    except Exception as error:
        if not hasattr(error, "format_message"):  # Typer's usage errors, whose class it keeps private
            raise
        if type(error).__name__ == "NoArgsIsHelpError":
            print(error.format_message())
            sys.exit(2)
        _fail(f"{error.format_message()} See --help.", 2)
    finally:
        signal.signal(signal.SIGTERM, previous)
    if status:
        _fail("Interrupted.", status)
