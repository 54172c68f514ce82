"""A repo to write to: the right to do so, the commit, and the Hub's errors as one line."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

from huggingface_hub import CommitInfo, CommitOperationAdd, CommitOperationDelete, HfApi, get_token
from huggingface_hub.errors import HfHubHTTPError, HFValidationError, HTTPError
from huggingface_hub.utils import validate_repo_id

from hf_mod.hub.contents import stale_files
from hf_mod.model.errors import MoDError
from hf_mod.model_cards.inheritance import CARD, read_card
from hf_mod.progress import note

T = TypeVar("T")

WAITS = 1, 4  # seconds before each new try, for the requests that the client does not repeat by itself


class Repository:
    """Making one checks what can be checked without the Hub. `open` asks the Hub."""

    def __init__(
        self,
        repo_id: str,
        private: bool | None = None,
        revision: str | None = None,
        token: str | bool | None = None,
        create_pr: bool = False,
    ) -> None:
        try:
            validate_repo_id(repo_id)
        except HFValidationError:
            raise MoDError(f'"{repo_id}" is not a repo id. Write NAME or OWNER/NAME.') from None
        if revision is not None and not revision.strip():
            raise MoDError("The revision is empty. Give a branch's name, or leave it out for main.")
        token = get_token() if token is None or token is True else token
        if not token:
            raise MoDError("Pushing needs a token with write access. Run `hf auth login`, or set HF_TOKEN.")
        self.id, self.private, self.revision, self.create_pr = repo_id, private, revision, create_pr
        self._token, self._api = token.strip(), HfApi(token=token.strip(), library_name="hf-mod")
        self._is_open = False

    def open(self) -> None:
        """Create the repo and the branch if they are new, and make sure that they can be written to."""
        if not self._is_open:
            with self._explained():
                _retried(self._open)
            self._is_open = True

    def _open(self) -> None:
        api = self._api
        self.id = api.create_repo(self.id, private=self.private or None, exist_ok=True).repo_id
        if self.private and not api.repo_info(self.id).private:
            raise MoDError(f"{self.id} exists and is public. Make it private on the Hub, or choose another name.")
        if not self.create_pr and not (self.revision or "").startswith("refs/pr/"):
            api.auth_check(self.id, write=True)  # `create_repo` is content with a repo that it can read
            if self.revision not in (None, "main"):
                api.create_branch(self.id, branch=self.revision, exist_ok=True)

    def commit(
        self,
        files: dict[str, Path | bytes],
        card: Callable[[str], str],
        message: str,
        description: str | None,
        retry: str,
    ) -> CommitInfo:
        """One commit of `files`, and of what `card` makes of the repo's own card. `retry` ends any error."""
        api = self._api
        where: dict[str, Any] = {"repo_id": self.id, "revision": self.revision}

        def commit() -> CommitInfo:
            old = api.list_repo_files(**where)
            theirs = read_card(Path(api.hf_hub_download(filename=CARD, **where))) if CARD in old else ""
            deletions = [CommitOperationDelete(name) for name in stale_files(old, files)]
            return api.create_commit(
                operations=[*additions, CommitOperationAdd(CARD, card(theirs).encode()), *deletions],
                commit_message=message,
                commit_description=description,
                create_pr=self.create_pr,
                **where,
            )

        with self._explained(retry):
            additions = [CommitOperationAdd(name, content) for name, content in files.items()]
            # The weights go first, so that an edit made to the card during a long upload is seen.
            api.preupload_lfs_files(additions=additions, create_pr=self.create_pr, free_memory=False, **where)
            return _retried(commit)

    @contextmanager
    def _explained(self, advice: str = "") -> Iterator[None]:
        try:
            yield
        except MoDError:
            raise
        except (HTTPError, OSError, ValueError, RuntimeError) as error:  # the last is from Xet storage
            status = _status(error)
            if status == 401:
                problem = "The Hub refused the token (401). Run `hf auth login`, or correct HF_TOKEN."
            elif status == 403:
                problem = f"The token may not write to {self.id} (403). Check the owner's name and the token's rights."
            else:
                detail = getattr(error, "server_message", None) or str(error) or type(error).__name__
                detail = " ".join(detail.replace(self._token, "***").split()).rstrip(".")
                problem = f"Pushing to {self.id} failed{f' ({status})' if status else ''}: {detail}."
            raise MoDError(f"{problem} {advice}".rstrip()) from None  # the cause could show the token


def _status(error: Exception) -> int | None:
    return error.response.status_code if isinstance(error, HfHubHTTPError) else None


def _retried(request: Callable[[], T]) -> T:
    for wait in WAITS:
        try:
            return request()
        except HTTPError as error:
            if _status(error) not in (None, 408, 429, 500, 502, 503, 504):
                raise
            note(f"The Hub failed ({_status(error) or 'no answer'}). Trying again in {wait} s.")
            time.sleep(wait)
    return request()
