"""For the processes that tests start. Up to a quarter of their time would go to the garbage collector, which goes
through PyTorch's and Transformers' objects again and again while they are imported, and once more at the exit."""

import atexit
import gc
import sys

gc.set_threshold(50_000)


@atexit.register
def _skip_last_collection():
    if "triton" not in sys.modules:  # its bindings would report leaks
        gc.freeze()
