"""Which process imported the package. Any other is a fork, whose OpenMP pool may have no threads."""

import os

IMPORTED_BY = os.getpid()
