"""Which exceptions are the user's to mend, and what to say about each."""

import traceback

from jinja2 import TemplateError
from safetensors import SafetensorError

from hf_mod.checkpoint.names import out_of_memory
from hf_mod.model.errors import MoDError


def describe(error: Exception) -> str | None:
    """None for a fault in the program, which keeps its traceback."""
    if isinstance(error, MoDError):
        return str(error)
    if out_of_memory(error):
        return "There is not enough memory. Try fewer tokens, a smaller batch, or --dtype bfloat16."
    files = [frame.f_code.co_filename for frame, _ in traceback.walk_tb(error.__traceback__)]
    if isinstance(error, TemplateError) or "<template>" in files:  # Jinja's name for one that is not from a file
        return f"The tokenizer's chat template fails: {error}"
    return str(error) if isinstance(error, OSError | SafetensorError) else None
