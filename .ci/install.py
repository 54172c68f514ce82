"""Install this checkout into .venv: `python3 .ci/install.py [EXTRA]`. It needs only the standard library."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PYTHON = ROOT / ".venv" / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
CPU_TORCH = "torch==2.13.0+cpu"
CPU_INDEX = "https://download.pytorch.org/whl/cpu"


def _succeeds(*arguments: str, quiet: bool = True) -> bool:
    return subprocess.run([PYTHON, *arguments], capture_output=quiet, cwd=ROOT).returncode == 0


def _install_cpu_torch() -> None:
    """On Linux the default build brings gigabytes of CUDA, which only a machine with a GPU can use."""
    if sys.platform != "linux" or shutil.which("nvidia-smi") or _succeeds("-m", "pip", "show", "torch"):
        return
    for source in ([], ["--extra-index-url", CPU_INDEX]):
        if _succeeds("-m", "pip", "install", "--no-compile", "--no-deps", CPU_TORCH, *source):
            return
    print("No CPU build of PyTorch is on offer, so pip takes the default one.", flush=True)


def install(extra: str = "") -> Path:
    """Returns the environment's Python. An environment that is up to date is left alone."""
    if sys.version_info < (3, 11):  # noqa: UP036 (this runs before pip could say so)
        sys.exit("error: hf-mod needs Python 3.11 or later.")
    done, project = ROOT / ".venv" / f"installed-{extra or 'base'}", (ROOT / "pyproject.toml").read_bytes()
    if done.exists() and done.read_bytes() == project:
        return PYTHON
    print("Installing into .venv", flush=True)
    if not PYTHON.exists() or not _succeeds("-m", "pip", "--version"):
        made = subprocess.run([sys.executable, "-m", "venv", ROOT / ".venv"])
        if made.returncode:
            sys.exit("error: Python could not make .venv. On Debian or Ubuntu, install python3-venv.")
    _install_cpu_torch()
    if not _succeeds("-m", "pip", "install", "-q", "--no-compile", "-e", f".[{extra}]" if extra else ".", quiet=False):
        sys.exit("error: pip could not install hf-mod. Its reason is above.")
    # Transformers imports torchao whenever it finds it, which is slow and prints warnings. Only its own test sees it.
    apart = "--no-compile", "--no-deps", "--upgrade", "--target", str(ROOT / ".venv" / "apart")
    if extra == "dev" and not _succeeds("-m", "pip", "install", "-q", *apart, "torchao", quiet=False):
        sys.exit("error: pip could not install torchao. Its reason is above.")
    # Compile what is used, once: that is far quicker than letting pip compile everything.
    imports = "import sys; sys.dont_write_bytecode = False; import hf_mod.cli, hf_mod.finetune.training"
    subprocess.run([PYTHON, "-c", imports], check=True)
    done.write_bytes(project)
    return PYTHON


if __name__ == "__main__":
    install(*sys.argv[1:])
