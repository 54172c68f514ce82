"""benchmarks/showcase.py on a tiny model."""

from importlib import import_module
from pathlib import Path

import tiny
from scripts import run_script

from hf_mod.generate import generate


def test_the_page_has_both_sides_answers_and_the_card_is_measured_once(data, capsys):
    model = tiny.routed(prompt_budget=0.6, budget=1.0, budgets=[1.0])
    model.config.source = "owner/Tiny"
    tiny.save("one", model)
    manual = (Path(__file__).parents[2] / "docs/benchmarks.md").read_text("utf-8")
    Path("root/docs").mkdir(parents=True)
    Path("root/docs/benchmarks.md").write_text(manual + "A later section.", "utf-8")
    run_script("showcase.py --samples one --new-tokens 4 --cards one --data text.txt --root root")
    page = Path("root/docs/benchmarks.md").read_bytes().decode()
    showcase = import_module("showcase")
    document, question = showcase.DOCUMENT, showcase.QUESTIONS[0]
    assert page.startswith(manual.partition(showcase.START)[0])
    assert page.endswith(manual.partition(showcase.END)[2] + "A later section.")
    for budget in (1.0, 0.6):
        answer = generate("one", f"{document}\n\n{question}", prompt_budget=budget, max_new_tokens=4)["text"]
        assert f"text\n{answer}\n```" in page.partition(question)[2].partition(showcase.QUESTIONS[1])[0]
    assert "Routed, at a realised prompt budget of 0." in page
    assert "text.txt" in Path("root/model_cards/Tiny-mod/README.md").read_text("utf-8")
    assert "Scoring" in capsys.readouterr().err
    run_script("showcase.py --cards one --data text.txt --root root")
    assert "Scoring" not in capsys.readouterr().err
