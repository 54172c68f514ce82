"""A repo to write to: the right to do so, the commit, and the Hub's errors as one line."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import quote

from huggingface_hub import CommitInfo, CommitOperationAdd, CommitOperationDelete, HfApi, get_token
from huggingface_hub.errors import BadRequestError, HFValidationError
from huggingface_hub.utils import build_hf_headers, get_session, hf_raise_for_status, validate_repo_id

from hf_mod.hub.contents import stale_files
from hf_mod.hub.failures import ERRORS, RATE_LIMIT, Failure, read_failure
from hf_mod.model.errors import MoDError
from hf_mod.model_cards.inheritance import CARD, read_card
from hf_mod.terminal.progress import note

T = TypeVar("T")

WAITS = 1, 4, 15  # seconds before each new try, unless the Hub says how long to wait
UNSTATED_WAIT, LONGEST_WAIT = 60, 3600  # for a rate limit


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

        def as_it_stands() -> tuple[list[str], str]:
            old = api.list_repo_files(**where)
            return old, card(read_card(Path(api.hf_hub_download(filename=CARD, **where))) if CARD in old else "")

        def commit() -> CommitInfo:
            old, merged = as_it_stands()  # once more, so that an edit made during a long upload is seen
            deletions = [CommitOperationDelete(name) for name in stale_files(old, files)]
            return api.create_commit(
                operations=[*additions, CommitOperationAdd(CARD, merged.encode()), *deletions],
                commit_message=message,
                commit_description=description,
                create_pr=self.create_pr,
                **where,
            )

        with self._explained(retry):
            _retried(lambda: self._validate(as_it_stands()[1]))
            additions = [CommitOperationAdd(name, content) for name, content in files.items()]
            _retried(lambda: self._upload(additions))
            return _retried(commit)

    def _ask(self, method: str, path: str, **request: Any) -> None:
        headers = build_hf_headers(token=self._token, library_name="hf-mod")
        url = f"{self._api.endpoint}/api/{path}"
        hf_raise_for_status(get_session().request(method, url, headers=headers, **request))

    def _validate(self, card: str) -> None:
        try:
            self._ask("POST", "validate-yaml", json={"content": card, "repoType": "model"})
        except BadRequestError as error:
            reason = read_failure(error).message.rstrip(".")
            raise ValueError(f"the Hub refuses the metadata in {CARD}: {reason}. Correct it there") from None

    def _upload(self, additions: list[CommitOperationAdd]) -> None:
        try:
            self._api.preupload_lfs_files(
                self.id, additions, revision=self.revision, create_pr=self.create_pr, free_memory=False
            )
        except ConnectionError as error:
            if "/xet-write-token/" in str(error):  # Xet has dropped the Hub's reason, and how long to wait
                path = f"models/{self.id}/xet-write-token/{quote(self.revision or 'main', safe='')}"
                self._ask("GET", path, params={"create_pr": 1} if self.create_pr else {})
            raise

    @contextmanager
    def _explained(self, advice: str = "") -> Iterator[None]:
        try:
            yield
        except MoDError:
            raise
        except ERRORS as error:
            failure = read_failure(error)
            status = f" ({failure.status})" if failure.status else ""
            reason = " ".join(failure.message.replace(self._token, "***").split()).rstrip(".")
            sentences = f"Pushing to {self.id} failed{status}: {reason}.", _remedy(failure), advice
            raise MoDError(" ".join(filter(None, sentences))) from None  # the cause could show the token


def _remedy(failure: Failure) -> str:
    if failure.status == 401:
        return "Run `hf auth login`, or correct HF_TOKEN."
    if failure.status == 403 and failure.message.startswith("Forbidden"):  # the Hub has given no reason
        return "Check the owner's name, the token's rights and the storage quota."
    return f"The Hub asks to wait {math.ceil(failure.wait / 60)} min." if failure.passing and failure.wait else ""


def _retried(request: Callable[[], T]) -> T:
    for own_wait in WAITS:
        try:
            return request()
        except ERRORS as error:
            failure = read_failure(error)
            limited = failure.status == RATE_LIMIT
            wait = max(own_wait, math.ceil(failure.wait or UNSTATED_WAIT * limited))
            if not failure.passing or wait > LONGEST_WAIT:
                raise
        problem = "limits the rate of requests" if limited else "failed"
        note(f"The Hub {problem} ({failure.status or 'no answer'}). Trying again in {wait} s.")
        time.sleep(wait)
    return request()
