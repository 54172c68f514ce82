"""Pushing a checkpoint's folder."""

import shlex
from pathlib import Path

from huggingface_hub import CommitInfo, snapshot_download

from hf_mod.arguments.checks import check_flag, check_name
from hf_mod.checkpoint.configs import routed_config
from hf_mod.checkpoint.names import Name
from hf_mod.hub.contents import checkpoint_files, has_tokenizer
from hf_mod.hub.failures import ERRORS, read_failure
from hf_mod.hub.repository import Repository
from hf_mod.model.errors import MoDError
from hf_mod.model_cards.card import Card
from hf_mod.model_cards.picture import PICTURE
from hf_mod.terminal.progress import note


def push(
    model: Name, repo_id: str, *, private: bool = False, revision: str | None = None, token: str | None = None
) -> CommitInfo:
    """Upload a converted model in one commit, with its tokenizer, code and card. Nothing local is changed.

    Args:
        model: The folder or Hub id of a converted model. One in memory has `push_to_hub`.
        repo_id: NAME or OWNER/NAME. The repo is created if it is new.
        private: Create the repo private, and refuse one that is public.
        revision: The branch, which is created if it is new. main by default.
        token: In place of the one from `hf auth login` or HF_TOKEN.
    """
    if hasattr(model, "push_to_hub"):
        raise MoDError("push takes a folder or a Hub id. For a model in memory, call model.push_to_hub(repo_id).")
    check_name("MODEL", model)
    repository = Repository(repo_id, private, revision, token)
    if Path(model).is_dir():
        folder = Path(model)
    else:
        if token is None:  # the clearest error, and before any download
            routed_config(model, None)
        try:
            folder = Path(snapshot_download(str(model), token=token))
        except ERRORS as error:
            raise MoDError(f"Cannot load {model}: {' '.join(read_failure(error).message.split())}") from error
    routed_config(folder, None)
    return upload(folder, repository, retry_advice(model, repository))


def destination(repo_id: str | None, private: bool, revision: str | None) -> Repository | None:
    """Where `--push-to-hub` sends a command's result, if anywhere."""
    check_flag("private", private)
    if repo_id is None and (private or revision is not None):
        raise MoDError(f"{'--private' if private else '--revision'} has no effect without --push-to-hub.")
    return None if repo_id is None else Repository(repo_id, private, revision)


def retry_advice(model: Name, repository: Repository) -> str:
    words = ["hf-mod", "push", str(model), repository.id, *["--private"] * bool(repository.private)]
    words += ["--revision", repository.revision] if repository.revision else []
    return f"The model is intact. To try again: {shlex.join(words)}"


def upload(
    folder: Path, repository: Repository, retry: str, message: str | None = None, description: str | None = None
) -> CommitInfo:
    """`retry` tells the user what to do after a failure."""
    files, card = checkpoint_files(folder), Card(folder)
    if card.picture is not None:
        files[PICTURE] = card.picture
    repository.open()  # only now, so that no repo is created for a folder that is incomplete
    if not has_tokenizer(files):
        note("The model has no tokenizer, so none is pushed. Add one with tokenizer.push_to_hub().")
    commit = repository.commit(
        files,
        lambda theirs: card.render(repository.id, repository.revision, [theirs]),
        message or "Upload Mixture-of-Depths model",
        description,
        retry,
    )
    if repository.create_pr and commit.pr_url is None:
        note(f"{commit.repo_url} has these files already, so no pull request was opened.")
    else:
        note(f"Pushed to {commit.pr_url or commit.repo_url}")
    return commit
