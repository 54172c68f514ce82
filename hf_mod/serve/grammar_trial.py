"""Compiling a client's grammar in a process of its own first, since llguidance has no limit on its stack or its time.

A long chain of `$ref` overflows the stack, and patterns in an `allOf` take exponential time. This file is also that
process's program, so it imports nothing of this package.
"""

import faulthandler
import subprocess
import sys
import threading

from llguidance import LLMatcher

SECONDS = 10
STACK_BYTES = 2 << 20  # a quarter of what the server's threads have


def compiles_safely(grammar: str) -> bool:
    """Whether llguidance comes to an end with it, be that an error."""
    try:
        trial = subprocess.run(
            [sys.executable, "-P", __file__], input=grammar.encode(), capture_output=True, timeout=SECONDS
        )
    except subprocess.TimeoutExpired:
        return False
    return trial.returncode == 0


if __name__ == "__main__":
    faulthandler.dump_traceback_later(2 * SECONDS, exit=True)  # in case the server is gone by then
    threading.stack_size(STACK_BYTES)
    threading.Thread(target=LLMatcher.validate_grammar, args=[sys.stdin.buffer.read().decode()]).start()
