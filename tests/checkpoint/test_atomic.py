"""Files and folders appear whole or not at all, and are on the disk before they get their names."""

import pytest
import torch

from hf_mod import MoDError
from hf_mod.calibration.workspace import beside
from hf_mod.checkpoint import atomic
from hf_mod.checkpoint.staging import staged


@pytest.fixture
def synced(monkeypatch):
    paths, sync = [], atomic.sync
    monkeypatch.setattr(atomic, "sync", lambda path: (paths.append(path), sync(path)))
    return paths


def test_a_folder_is_synced_under_its_hidden_name_and_then_its_parent(synced, tmp_path):
    with staged(tmp_path / "out") as folder:
        (folder / "logs").mkdir()
        (folder / "logs" / "events").write_text("1")
    assert set(synced[:-1]) == {folder, folder / "logs", folder / "logs" / "events"}
    assert synced[-1] == tmp_path
    assert (tmp_path / "out" / "logs" / "events").read_text() == "1"


def test_the_calibration_workspace_is_synced_and_survives_a_kill_in_its_first_write(synced, tmp_path):
    (tmp_path / "out.calibration").mkdir()
    (tmp_path / "out.calibration" / ".owner.safetensors.partial-0123abcd").touch()
    with beside(tmp_path / "out") as work:
        work.save("state", {"x": torch.ones(2)})
        assert [file.name for file in work.folder.iterdir()] == ["state.safetensors"]
    assert [path.name[:18] for path in synced] == [".state.safetensors", "out.calibration"]


def test_a_failure_keeps_the_old_file_and_a_link_is_not_written_through(tmp_path):
    blob, link = tmp_path / "blob", tmp_path / ("é" * 125)
    blob.write_text("old")
    link.symlink_to(blob)

    def interrupted():
        with atomic.atomic(link) as partial:
            partial.write_text("half")
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        interrupted()
    assert {file.read_text() for file in tmp_path.iterdir()} == {"old"}
    atomic.replace_file(link, b"new")
    assert {file: file.read_text() for file in tmp_path.iterdir()} == {blob: "old", link: "new"}


def test_neither_result_is_lost_when_the_name_is_taken_in_the_meantime(tmp_path):
    def overtaken():
        with atomic.atomic(tmp_path / "page.html", replace=False) as partial:
            partial.write_text("ours")
            (tmp_path / "page.html").write_text("theirs")

    with pytest.raises(MoDError, match=r"finished result is in .*page-\w{8}\.html"):
        overtaken()
    assert [file.read_text() for file in sorted(tmp_path.iterdir())] == ["ours", "theirs"]
