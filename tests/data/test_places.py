"""Folders, globs, saved data sets and the Hub."""

from pathlib import Path
from unittest.mock import Mock

import datasets
import pytest
import tiny
from pieces import read_documents

from hf_mod.data import check_data, describe_data, load_tokens
from hf_mod.model.errors import MoDError


@pytest.fixture(autouse=True)
def hub(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(datasets, "load_dataset", Mock())
    return datasets.load_dataset


def write(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)


def texts(data):
    return [piece.text for piece in read_documents(data, None)]


def table(*rows):
    return datasets.Dataset.from_dict({"text": list(rows)})


def test_folders_are_recursive_and_sorted_and_pass_over_the_rest():
    write({"d/z.txt": "z", "d/b/c.jsonl": '{"text": "c"}', "d/a.md": "a", "d/empty.txt": ""})
    write(dict.fromkeys(["d/.hidden.txt", "d/.git/x.txt", "d/README.md", "d/get.py", "d/paper.pdf"], "no"))
    assert texts("d") == ["a", "c", "z"]


def test_a_folder_of_code_is_text():
    write({"d/a.py": "a", "d/b.so": "\0" * 9, "d/Makefile": "m"})
    assert texts("d") == ["m", "a"]


def test_globs_under_a_folder_with_brackets(tmp_path):
    write({"d [1]/b.txt": "b", "d [1]/a.txt": "a", "d [1]/s/c.txt": "c", "d [1]/e.md": "e"})
    assert texts("d [1]/*.txt") == ["a", "b"]
    assert texts(tmp_path / "d [1]/**/*.txt") == ["a", "b", "c"]
    assert texts("d [1]/**") == ["a", "b", "e", "c"]


def test_saved_data_sets():
    table("a", None, "b").save_to_disk("one")
    datasets.DatasetDict(test=table("t"), train=table("r")).save_to_disk("splits")
    datasets.DatasetDict(dev=table("d"), test=table("t")).save_to_disk("neither")
    Path("one").rename("one [1]")
    assert texts(["one [1]", "splits", "splits/test"]) == ["a", "b", "r", "t"]
    with pytest.raises(MoDError, match=r'no "train" split\. It has: dev, test\.'):
        check_data("neither")


@pytest.mark.parametrize(
    ("data", "name", "config", "split"),
    [
        ("hf:wiki", "wiki", None, None),
        ("owner/set-2.5", "owner/set-2.5", None, None),
        ("hf:owner/set:en:test", "owner/set", "en", "test"),
        ("hf:owner/set::test", "owner/set", None, "test"),
    ],
)
def test_hub_data_sets_are_streamed(hub, data, name, config, split):
    stream = table("a", "b").to_iterable_dataset()
    hub.return_value = stream if split else datasets.IterableDatasetDict(train=stream)
    assert texts(data) == ["a", "b"]
    hub.assert_called_once_with(name, config, split=split, streaming=True)


def test_hub_failures_are_one_line(hub):
    hub.side_effect = ValueError("Config name is missing.\nPick one: en, de")
    with pytest.raises(MoDError, match=r"hf:owner/set could not be read .*missing\. Pick one: en, de"):
        check_data("owner/set")


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ("notes", "notes does not exist"),
        ("other/notes.txt", "does not exist"),
        ("d/notes", "does not exist"),
        ("./other/notes", "does not exist"),
        (Path("owner/set"), "does not exist"),
        (["hf:owner/set", "notes.txt"], "notes.txt does not exist"),
        ("d/*.csv", "matches no files"),
        (["d/a.txt", "blank"], "blank has no text"),
        ("https://example.invalid/a.txt", "is a URL"),
        ("hf:", "names no Hub data set"),
        ([], "No data was named"),
        ("", "No data was named"),
    ],
)
def test_bad_sources_fail_without_the_network(hub, data, message):
    write({"d/a.txt": "a", "blank/a.txt": "\n"})
    with pytest.raises(MoDError, match=message):
        check_data(data)
    hub.assert_not_called()


def test_descriptions_hold_no_local_path(tmp_path):
    data = [tmp_path / "a.txt", f"{tmp_path}/corpus/", f"{tmp_path}/*.md", "owner/set", "hf:wiki::test"]
    assert describe_data(data) == "a.txt, corpus, *.md, hf:owner/set, hf:wiki::test"


def test_files_that_a_folder_passes_over_are_counted(tmp_path, capsys):
    for name in ("a.md", "b.py", "c.py"):
        (tmp_path / name).write_text("Some text.")
    load_tokens(tmp_path, tiny.tokenizer())
    assert "Left out: files without a data suffix, which a glob would read (2)." in capsys.readouterr().err
