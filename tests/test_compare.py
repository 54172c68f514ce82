"""`hf-mod compare`: its counts and its page."""

import json

import pytest
import tiny

from hf_mod.compare import compare
from hf_mod.evaluation.differences import differences
from hf_mod.generate import generate

MODEL, TOKENIZER = tiny.prompts_alone(), tiny.tokenizer()
MODEL.generation_config.suppress_tokens = [*range(64), *range(90, tiny.VOCABULARY)]  # it writes small letters
HOSTILE = '</p><script>document.title="x"</script><img src=x onerror=alert(1)> [b]\x1b[2J\u202e & more text'
PROMPTS = ["Hi", "A much longer prompt, about the 3 rivers of the north and their ferries.", HOSTILE]


def answer(prompt, **budgets):
    return generate(MODEL, prompt, max_new_tokens=8, tokenizer=TOKENIZER, **budgets)["text"]


@pytest.fixture
def prompts(tmp_path):
    """The second one's reference is the dense model's answer."""
    rows = [{"prompt": prompt} for prompt in PROMPTS]
    rows[1]["reference"], rows[2]["reference"] = answer(PROMPTS[1], prompt_budget=1.0), "<b>bold</b>"
    (tmp_path / "prompts.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return tmp_path / "prompts.jsonl"


def test_differences_are_marked_by_the_word():
    left, right, likeness = differences("It is in Oban today.", "It is in Coll today.")
    assert (left, right[1], likeness) == (
        [("It is in ", False), ("Oban ", True), ("today.", False)],
        ("Coll ", True),
        5 / 6,
    )


def test_the_answers_are_those_of_generate_with_the_worst_first(prompts):
    result = compare(MODEL, prompts, prompt_budget=0.4, max_new_tokens=8, tokenizer=TOKENIZER)
    assert [each["number"] for each in result["answers"]] == [2, 3, 1]
    for each in result["answers"]:
        prompt = PROMPTS[each["number"] - 1]
        assert [each["dense"], each["routed"]] == [answer(prompt, prompt_budget=budget) for budget in (1.0, 0.4)]
    counts = [result[name] for name in ("prompts", "identical", "with_references", "dense_right", "routed_right")]
    assert counts == [3, 1, 2, 1, 0]
    assert result["realised_prompt_budget"] < 0.7


def test_the_references_may_be_in_any_column(run, routes_prompts, tmp_path):
    (tmp_path / "a.csv").write_text("question,gold,answer\nWhere?,Oban,Coll\n")
    words = "compare", routes_prompts, "--data", tmp_path / "a.csv", "--max-new-tokens", 1, "--json"
    assert run(*words, "--reference-column", "Gold").json()["answers"][0]["references"] == ["Oban"]


def test_the_command_prints_text_as_text_or_json(run, routes_prompts, prompts):
    words = "compare", routes_prompts, "--data", prompts, "--max-new-tokens", 4
    shown, figures = run(*words), run(*words, "--json", "--limit", 2)
    assert r"[b]\x1b[2J\u202e" in shown.out
    assert "of 3 answers are identical" in shown.out
    assert (figures.json()["prompts"], "--limit takes more" in figures.err) == (2, True)
    assert "line 1: The prompt's" in run(*words[:4], "--max-new-tokens", 1024).err


def test_the_page_marks_differences_and_runs_nothing(browser, prompts, tmp_path):
    out, page, requests = tmp_path / "page.html", browser.new_page(offline=True), []
    result = compare(MODEL, prompts, out=out, prompt_budget=0.4, max_new_tokens=8, tokenizer=TOKENIZER)
    page.on("request", lambda request: requests.append(request.url))
    page.goto(out.as_uri())
    worst, hostile, same = page.locator(".answer").all()
    assert "Prompt 2 only dense is right" in worst.inner_text()
    assert [worst.locator(tag).inner_text() for tag in ("del", "ins")] == [
        result["answers"][0][s] for s in ("dense", "routed")
    ]
    assert hostile.locator(".prompt").inner_text() == HOSTILE.replace("\x1b", r"\x1b").replace("\u202e", r"\u202e")
    assert "<b>bold</b>" in hostile.inner_text()
    assert (same.get_attribute("open"), same.locator("del, ins").count()) == (None, 0)
    assert "1 of 3 answers are identical" in page.inner_text("#counts")
    assert (page.locator("script, img").count(), requests) == (0, [out.as_uri()])
    page.set_viewport_size({"width": 360, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    page.close()
