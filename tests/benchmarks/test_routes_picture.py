"""benchmarks/routes_picture.py on a tiny model."""

import json
import shutil
from pathlib import Path

import pytest
import tiny
from matplotlib.image import imread
from scripts import run_script


@pytest.mark.skipif(shutil.which("chromium") is None, reason="needs Chromium")
def test_it_draws_the_questions_whole_article(data):
    import routes_picture

    tiny.save("model", tiny.skimming())
    rows = [("a", "One. " * 30, "How?"), ("a", "Two. " * 30, "Who?"), ("a", "Two. " * 30, "Why?"), ("b", "Three.", "?")]
    lines = (json.dumps(dict(zip(("title", "context", "question"), row, strict=True))) for row in rows)
    (file := Path("asked.jsonl")).write_text("\n".join(lines))
    assert routes_picture.with_its_article(file, "Who?").split("\n\n") == [rows[0][1], rows[1][1], "Who?"]
    run_script("routes_picture.py model --questions asked.jsonl --question Who? --out page.png")
    assert imread("page.png").shape[1] == routes_picture.WIDTH
