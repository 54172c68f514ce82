"""Running the scripts of benchmarks/ in this process."""

import runpy
import sys
from pathlib import Path
from unittest.mock import patch

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"


def run_script(command):
    script, *arguments = command.split()
    with patch.object(sys, "argv", [script, *arguments]):
        runpy.run_path(str(BENCHMARKS / script), run_name="__main__")
