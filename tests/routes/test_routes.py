"""`hf-mod routes` without a browser: the figures in the page, the terminal view, and what is refused."""

import json
import re
from pathlib import Path
from statistics import fmean

import pytest
import tiny
import torch
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

from hf_mod import MoDError
from hf_mod.convert import convert
from hf_mod.model.kv_cache import cache_bytes
from hf_mod.routes import routes
from hf_mod.terminal.escaping import inert

TEXT = "In 1779, the leaf ran photosynthesis."


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("routes") / "small", tiny.routed())


@pytest.fixture
def no_weights(monkeypatch):
    monkeypatch.setattr("hf_mod.checkpoint.loading.load_model", lambda *_: pytest.fail("The weights were loaded."))


def read_view(page):
    return json.loads(re.search(r'type="application/json">(.*?)</script>', page.read_text("utf-8"))[1])


def view_of(folder, model, text=TEXT, tokenizer=None, **options):
    routes(model, text, out=folder / "page.html", tokenizer=tokenizer or tiny.tokenizer(), **options)
    return read_view(folder / "page.html")


@pytest.mark.parametrize(
    "routing",
    [
        {},
        {"units": ["mlp"], "routed_layers": [1, 2, 3], "budget": 0.95},
        {"keep_kv": False, "name": "gpt2"},
        {"preset": "paper"},
        {"preset": "paper", "causal": "predictor"},
    ],
    ids=str,
)
def test_every_stop_is_a_real_forward_pass(tmp_path, routing, no_grad):
    model = tiny.routed(**routing)
    view = view_of(tmp_path, model)
    ids = tiny.tokenizer()(TEXT, return_tensors="pt")["input_ids"]
    assert view["stops"][view["start"]]["budget"] == model.config.budget
    assert len(view["stops"]) >= 3
    for stop in view["stops"]:
        output = model(ids, budget=stop["budget"], output_routing=True)
        assert stop["flops"] == output.routing.flops.sum()
        assert stop["cache_bytes"] == cache_bytes(output.cache)
        decisions = dict(zip(output.routing.units, output.routing.decisions[:, 0].tolist(), strict=True))
        table = []
        for column, ran, scores, threshold in zip(
            view["columns"], stop["ran"], stop["scores"], stop["thresholds"], strict=True
        ):
            name = f"{column['kind'].lower()}_{column['layer']}"
            table.append(decisions.get(name, [True] * len(TEXT)))
            assert column["routed"] == (name in decisions)
            assert [mark == "1" for mark in ran] == table[-1]
            if scores is not None:
                pairs = zip(scores[1:], table[-1][1:], strict=True)
                assert all(score >= threshold if kept else score <= threshold for score, kept in pairs)
        assert stop["depths"] == (torch.tensor(table).float().mean(0) * tiny.DEPTH).tolist()
    assert view["stops"][-1]["flops"] == output.routing.dense_flops.sum()


def test_the_paper_preset_slides_over_capacities(tmp_path):
    model = tiny.routed(preset="paper", capacity=0.3)
    view = view_of(tmp_path, model)
    *stops, dense = view["stops"]
    assert (stops[view["start"]]["label"], dense["label"]) == ("Capacity 0.3", "Routing off")
    capacities = [model.model.budget_table(model.config, stop["budget"])[0].capacity for stop in stops]
    assert capacities == sorted(capacities) == pytest.approx([float(stop["tick"]) for stop in stops], abs=1e-4)
    assert stops[0]["cache_bytes"] < dense["cache_bytes"]


@pytest.mark.parametrize("preset", ["retrofit", "paper"])
@pytest.mark.parametrize("budget", [0.83, 1.0])
def test_budget_sets_the_start_and_leaves_the_model_as_it_was(tmp_path, preset, budget):
    model = tiny.routed(preset=preset).train()
    own = model.config.budget
    view = view_of(tmp_path, model, budget=budget)
    assert view["stops"][view["start"]]["budget"] == budget
    assert (model.config.budget, model.training) == (own, True)


def test_tokens_take_the_kind_of_their_whole_word(tmp_path):
    early = ["<s>", "a", "the", "The", "photo", "##s", "it", "'", "s", "1", "##2", ".", "5", ",", "+"]
    vocabulary = [*early, *(f"filler{index}" for index in range(5000)), "leaf"]
    core = Tokenizer(models.WordPiece({word: index for index, word in enumerate(vocabulary)}, unk_token="<s>"))
    core.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    core.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>")
    text = "The photos, it's the leaf + 12.5."
    view = view_of(tmp_path, tiny.wrap(tiny.dense(vocab_size=len(vocabulary))), text, tokenizer)

    assert "".join(view["pieces"]) == text
    assert view["tokens"][0]["label"] == "<s>"
    stop = view["stops"][view["start"]]
    members = {
        "punctuation": [4, 15],
        "common words": [1, 5, 6, 7, 8],
        "rare words": [2, 3, 9],
        "digits": [11, 12, 13, 14],
        "other": [10],  # and not the first token
    }
    assert {kind["name"]: (kind["count"], kind["depth"]) for kind in stop["kinds"]} == {
        name: (len(indices), round(fmean(stop["depths"][index] for index in indices), 1))
        for name, indices in members.items()
    }
    common, rare = (fmean(stop["shares"][i] for i in members[name]) for name in ("common words", "rare words"))
    assert f"{abs(common / rare - 1):.0%} {'fewer' if common < rare else 'more'} FLOPs" in stop["verdict"]


def test_examples_are_the_most_used_words_and_then_the_longest(tmp_path):
    view = view_of(tmp_path, tiny.routed(), "A fern, moss, lichen, ivy and more ivy")
    rare = next(kind for kind in view["stops"][0]["kinds"] if kind["name"] == "rare words")
    assert [word for word, _ in rare["examples"]] == ["ivy", "lichen", "fern"]


def test_a_character_is_never_cut(tmp_path):
    characters = ["👩‍👩‍👧", "e\u0301", "🇫🇷", "ש", "光", "\n", "x"]
    view = view_of(tmp_path, tiny.routed(), "".join(characters))
    assert view["pieces"] == characters
    assert [token["label"] for token in view["tokens"][-5:]] == ["光 (1/3)", "光 (2/3)", "光 (3/3)", "\\n", "x"]


def test_the_command_reads_a_file_and_names_no_local_path(run, saved, tmp_path):
    file, page = tmp_path / "text.txt", tmp_path / "new" / "page.html"
    file.write_bytes("café\r\nau lait".encode("utf-16"))
    result = run("routes", saved, "--text", file, "--out", page, "--dtype", "bfloat16")
    assert result.status == 0
    assert f"from the file {file}" in result.err
    view = read_view(page)
    assert ("".join(view["pieces"]), view["model"], view["dtype"]) == ("café\nau lait", "small", "bfloat16")
    assert str(tmp_path.parent) not in page.read_text("utf-8")
    assert list(page.parent.iterdir()) == [page]


def test_the_piped_view_holds_the_map_and_the_counts(run, saved, no_grad):
    result = run("routes", saved, "--text", TEXT, "--budget", 0.6)
    ids = tiny.tokenizer()(TEXT, return_tensors="pt")["input_ids"]
    report = tiny.routed()(ids, budget=0.6, output_routing=True).routing
    rows = re.findall(r"^([#.]{4}) +([#.]{4}) +[\d.]+ (.+)$", result.out, re.MULTILINE)
    assert "".join(label for *_, label in rows) == TEXT.replace(" ", "␣")
    ran = [[mark == "#" for pair in zip(attention, mlp, strict=True) for mark in pair] for attention, mlp, _ in rows]
    assert ran == report.decisions[:, 0].T.tolist()
    assert f"Decoder FLOPs: {report.budget:.1%} of dense" in result.out
    assert re.search(r"digits +4 ", result.out)
    assert "\x1b" not in result.out


def test_the_coloured_view_leaves_controls_and_markup_inert(run, saved, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm-256color")
    monkeypatch.delenv("NO_COLOR", raising=False)
    out = run("routes", saved, "--text", "[red]a[/b] :smile: \x1b[2J\x07\x9b\r\u202e").out
    plain, colours = re.subn(r"\x1b\[[\d;]*m", "", out)
    assert colours
    assert r"[red]a[/b] :smile: \x1b[2J\x07\x9b\r\u202e" in plain
    assert not set(plain) & set("\x1b\x07\x9b\r\u202e")


def test_one_token_is_enough(run, saved):
    assert "does not have both common and rare words" in run("routes", saved, "--text", "a").out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--text", ""], "is empty"),
        (["--text", " \n"], "is empty"),
        (["--text", "a" * 1025], "has 1,025 tokens, and routes shows at most 1,024"),
        (["--text", "a" * 200_000], "at most 1,024 tokens"),
        (["--text", "caf\udce9"], "not valid UTF-8"),
        (["--text", "notes/missing.txt"], "There is no file notes/missing.txt"),
        (["--text", "a", "--budget", "0.01"], "lower than this model can reach"),
    ],
    ids=["empty", "blank", "long", "huge", "undecodable", "missing", "budget"],
)
def test_bad_input_is_refused_before_the_weights_load(run, saved, tmp_path, no_weights, arguments, message):
    result = run("routes", saved, *arguments, "--out", tmp_path / "page.html")
    assert (result.status, result.err.count("\n")) == (1, 1)
    assert message in result.err
    assert not list(tmp_path.iterdir())


def test_a_short_context_lowers_the_limit():
    with pytest.raises(MoDError, match="at most 16"):
        routes(tiny.wrap(tiny.dense(max_position_embeddings=16)), TEXT, tokenizer=tiny.tokenizer())


def test_a_model_without_routing_is_refused(run, source, tmp_path, no_weights):
    assert "not a routed model" in run("routes", source, "--text", TEXT).err
    convert(source, tmp_path / "raw", calibrate=False)
    assert "without calibration" in run("routes", tmp_path / "raw", "--text", TEXT).err


def test_nothing_is_overwritten(run, saved, tmp_path, no_weights):
    (tmp_path / "page.html").write_text("mine")
    assert "already exists" in run("routes", saved, "--text", TEXT, "--out", tmp_path / "page.html").err
    assert "is a folder" in run("routes", saved, "--text", TEXT, "--out", tmp_path).err
    assert (tmp_path / "page.html").read_text() == "mine"


def test_a_failed_write_leaves_nothing(run, saved, tmp_path, monkeypatch):
    def fill_the_disk(path, text, *_):
        path.write_bytes(text[:100].encode())
        raise OSError("No space left on device")

    monkeypatch.setattr(Path, "write_text", fill_the_disk)
    assert "No space left" in run("routes", saved, "--text", TEXT, "--out", tmp_path / "page.html").err
    assert not list(tmp_path.iterdir())


ALONE = {"budget": 1.0, "budgets": [1.0], "prompt_budget": 0.6, "prompt_tail": 16}


@pytest.mark.parametrize("routing", [ALONE, {"prompt_budget": 0.6, "prompt_tail": 16}], ids=["alone", "both"])
def test_every_prompt_budget_is_a_real_forward_pass(tmp_path, routing, no_grad):
    model = tiny.routed(**routing)
    view = view_of(tmp_path, model, prompt_budget=0.55, answer=" It did.")
    ids = tiny.tokenizer()(TEXT + " It did.", return_tensors="pt")["input_ids"]
    assert [stop["prompt_budget"] for stop in view["stops"]] == sorted([0.55, *model.config.prompt_budgets])
    assert view["stops"][view["start"]]["prompt_budget"] == 0.55
    assert [(part["start"], part["end"]) for part in view["parts"]] == [(0, 21), (21, 37), (37, 45)]
    for stop in view["stops"]:
        report = model(ids, prompt_length=37, prompt_budget=stop["prompt_budget"], output_routing=True).routing
        assert (stop["flops"], view["dense"]["flops"]) == (report.flops.sum(), report.dense_flops.sum())
        assert stop["part_shares"][0] == round(report.prompt_budget or 1, 3)
        assert stop["depths"] == (report.decisions[:, 0].sum(0) / 2).tolist()
        assert sum(kind["count"] for kind in stop["kinds"]) == 21 - 1


def test_without_an_answer_the_model_writes_one_that_fits(tmp_path):
    model, tokenizer = tiny.wrap(tiny.dense(max_position_embeddings=80), **ALONE), tiny.tokenizer()
    model.generation_config.num_beams = 2
    view = view_of(tmp_path, model)
    ids = model.generate(**tokenizer(TEXT, return_tensors="pt"), max_new_tokens=32, num_beams=1)
    written = inert(tokenizer.decode(ids[0], skip_special_tokens=True), keep="\n\t")
    assert written.startswith("".join(view["pieces"]))
    assert len(TEXT) == view["parts"][2]["start"] < view["parts"][2]["end"] == len(view["tokens"]) <= 80
    assert view_of(tmp_path / "full", model, "a" * 80)["stops"][0]["part_shares"][2] is None


def test_a_budget_alone_shows_the_routers_of_every_token(tmp_path):
    model = tiny.routed(prompt_budget=0.6)
    view = view_of(tmp_path, model, budget=0.8)
    assert (view["parts"], view["stops"][view["start"]]["label"]) == ([], "Budget 0.8")
    assert "".join(view["pieces"]) == TEXT
    assert view_of(tmp_path / "own", model)["parts"]


def test_the_terminal_shows_a_prompts_parts(run, saved, tmp_path, no_grad):
    tiny.save(tmp_path, model := tiny.routed(**ALONE))
    (tmp_path / "answer.txt").write_text("Yes")
    out = run("routes", tmp_path, "--text", TEXT, "--answer", tmp_path / "answer.txt", "--prompt-budget", 0.5).out
    ids = tiny.tokenizer()(TEXT + "Yes", return_tensors="pt")["input_ids"]
    report = model(ids, prompt_length=len(TEXT), prompt_budget=0.5, output_routing=True).routing
    _, prompt, tail, answer = re.split(r"^(?:Routed prompt|Dense tail|Answer)$", out, flags=re.MULTILINE)
    assert "".join(re.findall(r"^([#.=]{4}) +([#.=]{4})", prompt, re.MULTILINE)[5]).count(".") == (
        (~report.decisions[:, 0, 5]).sum()
    )
    assert [part.count("====") for part in (tail, answer)] == [2 * 16, 2 * 3]
    assert f"Routed prompt: {TEXT[:-16]}\nDense tail: {TEXT[-16:]}\nAnswer: Yes\n" in out
    assert f"Routed prompt: 21 tokens, {report.prompt_budget:.1%} of dense FLOPs\nDense tail: 16 tokens, 100.0%" in out
    assert "this one has no more" in run("routes", tmp_path, "--text", "Short").err
    assert "convert --prompt-budget 0.625" in run("routes", saved, "--text", TEXT, "--answer", "a").err
