"""`hf-mod compare`: its prompts, its counts and its page."""

import json

import pytest
import tiny

from hf_mod import MoDError
from hf_mod.compare import compare
from hf_mod.data.prompts import read_prompts
from hf_mod.evaluation.marking import differences, is_right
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


def read(tmp_path, name, content, column=None):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    found = read_prompts(tmp_path / name, column)
    return [([f"{m['role'][0]}:{m['content']}" for m in each.messages], each.references) for each in found]


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.txt", "One?\r\nTwo?\r\n".encode("utf-16"), [(["u:One?"], []), (["u:Two?"], [])]),
        ("a.txt", "One\nline more\n \nTwo?", [(["u:One\nline more"], []), (["u:Two?"], [])]),
        ("a.csv", "\ufeffQuestion;Answer\nSum?;4\nWhy?;\n", [(["u:Sum?"], ["4"]), (["u:Why?"], [])]),
        (
            "a.json",
            '[{"question": "Q", "context": "C", "answers": {"text": ["a", "b"]}}]',
            [(["u:C\n\nQ"], ["a", "b"])],
        ),
        ("a.jsonl", '{"system": "S", "instruction": "I", "input": "X", "output": 0}', [(["s:S", "u:I\n\nX"], ["0"])]),
        (
            "a.jsonl",
            '{"messages": [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}]}',
            [(["u:Q"], ["A"])],
        ),
    ],
)
def test_prompts_are_read_as_people_save_them(name, content, expected, tmp_path):
    assert read(tmp_path, name, content) == expected


def test_other_columns_have_to_be_named(tmp_path):
    row = '{"mail": "M", "task": "T"}'
    with pytest.raises(MoDError, match="It has: mail, task"):
        read(tmp_path, "a.jsonl", row)
    assert read(tmp_path, "a.jsonl", row, "task,mail") == [(["u:T\n\nM"], [])]


@pytest.mark.parametrize(
    ("said", "reference", "right"),
    [
        ("It was the River Tay.", "river tay", True),
        ("In 1308.", "308", False),
        ("Take a boat: B", "A", False),
        ("It is A.", "A", True),
        ("首都是北京。", "北京", True),
    ],
)
def test_a_right_answer_contains_its_reference(said, reference, right):
    assert is_right(said, reference) is right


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
