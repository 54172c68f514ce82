from pathlib import Path
from pydoc_data.topics import topics

import pytest
from commands import quick_commands  # noqa: F401 (it is used by every test here)
from scripts import BENCHMARKS


@pytest.fixture
def data(tmp_path, monkeypatch):
    """Makes a folder with text.txt and maths.jsonl the current one. Little of each module counts as code."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(BENCHMARKS)
    monkeypatch.setattr("texts.CODE_BYTES", 200)
    Path("text.txt").write_text("\n".join(topics.values())[:8000], "utf-8")
    Path("maths.jsonl").write_text("".join(f'{{"question": "{n}+{n}", "answer": "{2 * n}"}}\n' for n in range(400)))
