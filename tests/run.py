"""Install what the tests need into .venv, and run them. Arguments go to pytest."""

import runpy
import subprocess
import sys
from pathlib import Path

if __name__ == "__main__":
    root = Path(__file__).resolve().parent.parent
    python = runpy.run_path(str(root / ".ci" / "install.py"))["install"]("dev")
    sys.exit(
        subprocess.run(
            [python, "-m", "pytest", "-q", "-n", "auto", "--dist", "worksteal", *sys.argv[1:]], cwd=root
        ).returncode
    )
