"""The command parses its flags before it imports PyTorch, and `import hf_mod` in any other program registers all."""

import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def python(*arguments, folder=ROOT):
    """The finished process, and the modules that it imported."""
    done = subprocess.run([sys.executable, "-X", "importtime", *arguments], cwd=folder, capture_output=True, text=True)
    return done, {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}


@pytest.mark.parametrize(
    ("words", "answer"),
    [
        ("-m hf_mod --help", "convert"),
        ("SCRIPT --version", f"hf-mod {version('hf-mod')}\n"),
        ("-m hf_mod.finetune --help", "--lora-rank"),
        ("SCRIPT convert dense out --bugdet 0.5", "--budget"),
    ],
)
def test_help_and_mistyped_flags_do_not_wait_for_pytorch(words, answer, tmp_path):
    script = tmp_path / "hf-mod"
    script.write_text("from hf_mod.cli import main\nmain()")
    done, imported = python(*(script if word == "SCRIPT" else word for word in words.split()))
    assert answer in done.stdout + done.stderr
    assert "hf_mod.cli.convert" in imported
    assert not imported & {"torch", "transformers"}


def test_another_package_that_is_run_with_m_finds_the_auto_classes(tmp_path):
    (tmp_path / "tool").mkdir()
    (tmp_path / "tool" / "__init__.py").write_text("import hf_mod")
    (tmp_path / "tool" / "__main__.py").write_text("import transformers\nprint('mod' in transformers.CONFIG_MAPPING)")
    assert python("-m", "tool", "hf_mod", folder=tmp_path)[0].stdout == "True\n"
