"""What the Hub does besides succeeding at once: slow transfers, quotas, rate limits, error pages and Xet."""

import hashlib
import time
from contextlib import suppress
from email.utils import formatdate

import pytest
import tiny
from hub_server import BAD_GATEWAY, DROP, QUOTA, WRITER, Reply
from huggingface_hub import ModelCard

from hf_mod import MoDError
from hf_mod.convert import convert
from hf_mod.hub import push

REPO = "owner/routed"


def failure(run, model):
    result = run("push", model, REPO)
    assert result.status == 1
    assert WRITER not in result.err
    return result.err.splitlines()[-1]


def test_transfers_show_their_progress_and_loading_does_not(hub, run, converted, monkeypatch):
    assert "model.safetensors: 100%" in run("push", converted, REPO).err
    monkeypatch.setenv("TQDM_POSITION", "-1")  # the client then draws a download's bar without a terminal
    shown = run("generate", REPO, "Hi", "--max-new-tokens", 1, "--engine", "torch").err
    assert "model.safetensors: 100%" in shown
    assert "Loading weights" not in shown


@pytest.mark.parametrize("call", ["create", "preupload", "batch", "store", "commit"])
def test_a_full_quota_is_reported_in_the_hubs_words(call, hub, run, converted):
    hub.faults[call] = [QUOTA] * 2
    line = failure(run, converted)
    assert "(403): Private repository storage limit reached." in line
    assert "token" not in line
    assert not hub.waits


def test_a_403_without_a_reason_names_each_likely_one(hub, run, converted):
    hub.faults["commit"] = [Reply(403, "<html>")]
    assert "the token's rights and the storage quota" in failure(run, converted)


@pytest.mark.parametrize("call", ["create", "authorise", "validate", "commit"])
@pytest.mark.parametrize(
    ("headers", "wait"),
    [({"RateLimit": '"api";r=0;t=240'}, 240), ({"Retry-After": "90", "RateLimit": '"api";r=7;t=240'}, 90), ({}, 60)],
)
def test_a_rate_limit_is_waited_out(call, headers, wait, hub, run, converted):
    hub.faults[call] = [Reply(429, {"error": "Slow down"}, headers)]
    assert f"Trying again in {wait} s." in run("push", converted, REPO).err
    assert hub.waits == [wait]
    assert "model.safetensors" in hub.files(REPO)


def test_a_wait_may_be_a_date_and_one_of_hours_is_left_to_the_user(hub, run, converted):
    hub.faults["commit"] = [Reply(429, {}, {"Retry-After": formatdate(time.time() + 3000, usegmt=True)})]
    push(converted, REPO)
    assert hub.waits == [pytest.approx(2700, abs=300)]
    hub.files(REPO).clear()
    hub.faults["commit"] = [Reply(429, {"error": "Too many commits"}, {"Retry-After": "7200"})]
    assert "Too many commits. The Hub asks to wait 120 min." in failure(run, converted)
    assert len(hub.waits) == 1


@pytest.mark.parametrize("faults", [[BAD_GATEWAY], [None, BAD_GATEWAY]], ids=["before the weights", "in the commit"])
def test_an_error_page_from_validation_is_retried(faults, hub, run, converted):
    hub.faults["validate"] = list(faults)
    push(converted, REPO)
    assert hub.waits == [1]
    assert "README.md" in hub.files(REPO)
    hub.faults["validate"] = [BAD_GATEWAY] * 9
    assert "(502): Bad Gateway." in failure(run, converted)


def test_the_card_is_validated_before_any_weight_is_sent(hub, run, folder):
    card = folder / "README.md"
    card.write_text(card.read_text().replace("---\n", "---\nlanguage: Norwegian\n", 1))
    assert 'metadata in README.md: "language" with value "Norwegian" is not valid.' in failure(run, folder)
    assert "preupload" not in hub.calls


@pytest.mark.parametrize(("written", "meant"), [("no", "no"), ("[da, no, sv]", ["da", "no", "sv"])])
def test_norwegian_stays_a_language(written, meant, hub, source, tmp_path):
    hub.host("maker/dense", source)
    hub.files("maker/dense")["README.md"] = f"---\nlanguage: {written}\n---\n".encode()
    convert("maker/dense", tmp_path / "out", calibrate=False, push_to_hub=REPO)
    assert ModelCard(hub.files(REPO)["README.md"].decode()).data.language == meant

    own = b"---\ntags: [on]\nduration: 12:30\ninference: false\nsteps: 12\n---\n"
    hub.files(REPO)["README.md"] = own
    push(tmp_path / "out", REPO)
    data = ModelCard(hub.files(REPO)["README.md"].decode()).data
    assert (data.tags[-1], data.duration, data.inference, data.steps) == ("on", "12:30", False, 12)


@pytest.mark.parametrize("faults", [[], [DROP], [500], [500, DROP]], ids=str)
def test_a_retried_push_opens_one_pull_request(faults, hub):
    earlier = tiny.routed().push_to_hub(REPO, create_pr=True)
    hub.faults["commit"] = list(faults)
    commit = tiny.routed(seed=1).push_to_hub(REPO, create_pr=True)
    assert (earlier.pr_num, commit.pr_num, len(hub.repos[REPO].pulls), hub.files(REPO)) == (1, 2, 2, {})
    assert hub.repos[REPO].at(commit.oid)[1] is hub.files(REPO, commit.pr_revision)


def test_a_lost_answer_makes_no_second_commit_and_no_change_makes_no_pull_request(hub, capsys):
    hub.faults["commit"] = [DROP]
    tiny.routed().push_to_hub(REPO)
    assert tiny.routed().push_to_hub(REPO, create_pr=True).pr_url is None
    assert hub.repos[REPO].commits == 1
    assert "no pull request was opened" in capsys.readouterr().err


@pytest.mark.parametrize(("rule", "named"), [("*.safetensors", "model.safetensors"), ("*.md", "README.md")])
def test_a_gitignore_that_would_drop_a_file_stops_the_push(rule, named, hub, run, source, converted):
    hub.host(REPO, source)
    hub.files(REPO)[".gitignore"] = rule.encode()
    before = dict(hub.files(REPO))
    assert f".gitignore makes the Hub drop {named}" in failure(run, converted)
    assert hub.files(REPO) == before


@pytest.mark.parametrize("name", ["model.safetensors", "modeling_mod.py"])
def test_a_file_that_does_not_arrive_is_no_success(name, hub, run, source, converted):
    hub.host(REPO, source)  # with other weights of that name
    hub.loses = {name}
    assert f"{name} did not arrive. The commit was made" in failure(run, converted)


def test_an_edit_is_not_lost_to_a_cached_card(hub, converted):
    for _ in range(2):
        push(converted, REPO)
    hub.files(REPO)["README.md"] += b"\nWritten on the Hub.\n"
    hub.faults["resolve"] = [503] * 14
    with suppress(MoDError):
        push(converted, REPO)
    assert b"Written on the Hub." in hub.files(REPO)["README.md"]


@pytest.mark.usefixtures("xet")
class TestXet:
    @pytest.mark.parametrize("call", ["xet_token", "xet_chunks", "xet_index"])
    @pytest.mark.parametrize("fault", [500, DROP])
    def test_a_fault_that_outlasts_its_own_tries_is_retried(self, call, fault, hub, converted):
        hub.faults[call] = [fault] * 4
        push(converted, REPO)
        assert hub.waits
        weights = (converted / "model.safetensors").read_bytes()
        assert hub.files(REPO)["model.safetensors"].decode() == hashlib.sha256(weights).hexdigest()

    @pytest.mark.parametrize(
        ("call", "fault", "words"),
        [
            ("xet_token", QUOTA, "(403): Private repository storage limit reached. The model is intact."),
            ("xet_token", 401, "Run `hf auth login`"),
            ("xet_chunks", QUOTA, "(403): Forbidden, from Xet storage. Check the owner's name"),
            ("xet_index", 503, "(503): Service Unavailable, from Xet storage."),
            ("xet_index", Reply(200, "<html>"), "Invalid response"),
        ],
    )
    def test_a_lasting_fault_is_named(self, call, fault, words, hub, converted):
        hub.faults[call] = [fault] * 99
        with pytest.raises(MoDError, match="To try again") as caught:
            push(converted, REPO)
        assert words in str(caught.value)
        assert not hub.files(REPO)

    def test_a_rate_limit_is_waited_out(self, hub, converted):
        hub.faults["xet_token"] = [Reply(429, {}, {"RateLimit": '"api";r=0;t=200'})] * 3
        push(converted, REPO)
        assert hub.waits == [200]

    @pytest.mark.parametrize("command", [["push", REPO], ["generate", "Hi"]])
    @pytest.mark.parametrize("fault", [503, Reply(200, "<html>")])
    def test_a_failed_download_is_one_line(self, command, fault, hub, run, converted):
        hub.host("other/routed", converted)
        hub.serves_xet, hub.faults["xet_download"] = True, [fault] * 99
        result = run(command[0], "other/routed", command[1])
        assert "xet_download" in hub.calls
        assert result.err.splitlines()[-1].startswith("error: Cannot load other/routed")
