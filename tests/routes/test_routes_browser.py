"""The routes page in headless Chromium."""

import re

import pytest
import tiny
import torch

from hf_mod.model.kv_cache import cache_bytes
from hf_mod.routes import routes

TEXT = "In 1779, the leaf ran photosynthesis."
IDS = tiny.tokenizer()(TEXT, return_tensors="pt")["input_ids"]


@pytest.fixture
def open_page(browser, tmp_path):
    """Opens the page of a model and a text. Afterwards it must have asked for nothing and reported no error."""
    file, page, requests, errors = tmp_path / "page.html", browser.new_page(offline=True), [], []
    page.on("request", lambda request: requests.append(request.url))
    page.on("pageerror", lambda error: errors.append(error))
    page.on("console", lambda message: errors.append(message.text))

    def open_page(model, text=TEXT, **options):
        routes(model, text, out=file, tokenizer=tiny.tokenizer(), **options)
        page.goto(file.as_uri())
        return page

    yield open_page
    page.close()
    assert (requests, errors) == ([file.as_uri()], [])


def cell(page, token, column):
    return page.locator(".row:not(.axis)").nth(token).locator(".cell").nth(column)


def test_the_slider_shows_the_counts_of_real_passes(open_page, no_grad):
    model = tiny.routed(keep_kv=False)
    page = open_page(model)
    assert page.inner_text("#setting") == "Budget 0.75"
    dense = cache_bytes(model(IDS, budget=1.0).cache)
    page.press("#slider", "Home")
    for budget in model.config.budgets:
        output = model(IDS, budget=budget, output_routing=True)
        report = output.routing
        assert page.inner_text("#setting") == (f"Budget {budget:g}" if budget < 1 else "Routing off")
        assert page.inner_text("#flops") == f"{report.budget:.1%} of dense"
        ours, theirs = (logits[0].log_softmax(-1) for logits in (output.logits, model(IDS, budget=1.0).logits))
        assert page.inner_text("#agreement") == f"{(ours.argmax(-1) == theirs.argmax(-1)).float().mean():.0%}"
        kl = (theirs.exp() * (theirs - ours)).sum(-1).mean()
        assert float(page.inner_text("#kl").split()[-1]) == pytest.approx(float(kl), abs=1e-3)
        assert page.inner_text("#flops-detail").startswith(f"{report.flops.sum() / 1e6:.2f} of")
        assert page.inner_text("#cache") == f"{cache_bytes(output.cache) / dense:.1%} of dense"
        assert page.locator("#map .skipped").count() == (~report.decisions).sum()
        digits = page.locator("#kinds tr", has_text="digits").locator("td").all_inner_texts()
        assert digits[0] == "4"
        assert float(digits[1]) == pytest.approx(float(report.decisions[:, 0, 3:7].sum()) / 8, abs=0.051)
        page.press("#slider", "ArrowRight")


def test_the_text_is_shaded_by_depth(open_page, no_grad):
    model = tiny.routed()
    page, depths = open_page(model), model(IDS, output_routing=True).routing.decisions[:, 0, 1:].sum(0)
    colours = page.locator("#text span").evaluate_all("all => all.map(span => getComputedStyle(span).backgroundColor)")
    lightness = [float(re.match(r"oklab\(([\d.]+)", colour)[1]) for colour in colours[1:]]
    by_depth = [light for _, light in sorted(set(zip(depths.tolist(), lightness, strict=True)))]
    assert len(by_depth) == len(depths.unique()) > 2
    assert by_depth == sorted(set(by_depth), reverse=True)


def test_hover_and_keys_show_the_score_and_its_threshold(open_page, no_grad):
    model = tiny.routed()
    page, report = open_page(model), model(IDS, output_routing=True).routing

    def expected(token, unit):
        index = report.units.index(unit)
        threshold = model.model.budget_table(model.config, 0.75)[index].threshold
        verdict = "ran" if report.decisions[index, 0, token] else "skipped"
        return (
            f"layer {unit[-1]}: {verdict} router score {report.scores[index, 0, token]:.3f}, threshold {threshold:.3f}"
        )

    page.focus("#slider")
    for key in "Tab", "Tab", "Tab", "ArrowDown", "ArrowDown", "ArrowRight":
        page.keyboard.press(key)
    assert f"Attention, {expected(2, 'attention_1')}" in " ".join(page.inner_text("#tip").split())
    cell(page, 5, tiny.DEPTH + 2).hover()
    assert f"MLP, {expected(5, 'mlp_2')}" in " ".join(page.inner_text("#tip").split())


def test_layers_without_a_router_always_run(open_page):
    page = open_page(tiny.routed(preset="paper"))
    assert page.inner_text("#setting") == "Capacity 0.5"
    assert page.locator("#map .cell").count() == tiny.DEPTH * len(TEXT)
    assert page.locator("#map .always").count() == 2 * len(TEXT)
    cell(page, 3, 0).hover()
    assert "It has no router." in page.inner_text("#tip")


def test_markup_emoji_and_right_to_left_text_stay_text(open_page):
    text = 'שלום עולם\n</script><script>document.title="x"</script><!-- <img src=x.png> &amp; {{ 7*7 }} 👩‍👩‍👧 مرحبا'
    page = open_page(tiny.routed(), text)
    assert page.text_content("#text") == text
    assert (page.title(), page.locator("script").count(), page.locator("img").count()) == ("Routes through llama", 2, 0)
    pieces = page.locator("#text span")
    assert pieces.filter(has_text="👩‍👩‍👧").count() == 1
    first, second, latin, after = (pieces.nth(index).bounding_box()["x"] for index in (0, 1, 10, 11))
    assert first > second
    assert latin < after


def test_a_long_text_stays_within_reach(open_page):
    page = open_page(tiny.routed(), TEXT * 12)
    page.locator("#text span").last.click()
    row, box = page.locator(".row").last.bounding_box(), page.locator("#map").bounding_box()
    assert box["height"] < page.viewport_size["height"]
    assert box["y"] < row["y"] < min(box["y"] + box["height"], page.viewport_size["height"])
    assert re.match(r"\. · depth", page.inner_text("#tip"))
    page.set_viewport_size({"width": 360, "height": 640})
    assert page.evaluate("document.querySelector('main').scrollWidth") <= 360


def test_a_prompt_is_shown_in_its_three_parts_at_each_prompt_budget(open_page, no_grad):
    model, answer = tiny.prompts_alone(), " It did."
    page, ids = open_page(model, answer=answer), tiny.tokenizer()(TEXT + answer, return_tensors="pt")["input_ids"]
    assert page.inner_text("#setting") == "Prompt budget 0.6"
    assert page.text_content("#text") == TEXT + answer
    assert page.locator("#map .part-name").all_inner_texts() == ["Routed prompt", "Dense tail", "Answer"]
    assert [page.locator(f".row.part-{part}").count() for part in range(3)] == [len(TEXT) - 16, 16, len(answer)]
    assert page.locator(".part-tag + span").all_text_contents() == [TEXT[0], TEXT[-16], answer[0]]
    assert page.locator(".row:not(.part-0) .cell:not(.always)").count() == 0
    page.press("#slider", "Home")
    for budget in model.config.prompt_budgets:
        report = model(ids, prompt_length=len(TEXT), prompt_budget=budget, output_routing=True).routing
        assert page.inner_text("#setting") == (f"Prompt budget {budget:g}" if budget < 1 else "Routing off")
        shares = [f"{share:.1%} of dense" for share in (report.prompt_budget or 1, 1, 1)]
        assert page.locator(".part-share").all_inner_texts() == shares
        assert page.inner_text("#flops") == f"{report.budget:.1%} of dense"
        assert page.locator("#map .skipped").count() == (~report.decisions).sum()
        page.press("#slider", "ArrowRight")
    page.set_viewport_size({"width": 360, "height": 640})
    assert page.evaluate("document.querySelector('main').scrollWidth") <= 360


def test_each_part_shows_its_own_routers_score(open_page, no_grad):
    model = tiny.routed(prompt_budget=0.6)
    table = model.model.prompt_table
    table.capacities = table.capacities.index_fill(1, torch.tensor([7]), 0.0)
    page, report = open_page(model, answer=""), model(IDS, prompt_length=len(TEXT), output_routing=True).routing
    for token, settings in (3, table(model.config, 0.6)), (30, model.model.budget_table(model.config, 0.75)):
        cell(page, token, 1).hover()
        assert f"score {report.scores[2, 0, token]:.3f}, threshold {settings[2].threshold:.3f}" in page.inner_text(
            "#tip"
        )
    cell(page, 3, 7).hover()
    assert "skipped It is closed" in " ".join(page.inner_text("#tip").split())
    assert page.locator("#map .part-name").all_inner_texts() == ["Routed prompt", "Prompt's tail"]
