"""A repo to write to: the right to do so, the commit, and the Hub's errors as one line."""

import math
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import quote

from huggingface_hub import CommitInfo, CommitOperationAdd, CommitOperationDelete, HfApi, get_token
from huggingface_hub.errors import BadRequestError, HFValidationError
from huggingface_hub.utils import build_hf_headers, get_session, hf_raise_for_status, validate_repo_id

from hf_mod.arguments.checks import check_flag, check_string
from hf_mod.checkpoint.stored import abridged
from hf_mod.hub.arrival import PullRequestWatch, check_not_ignored, not_arrived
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
        check_string("The repo id", repo_id)
        check_string("--revision", revision, optional=True)
        check_flag("private", private)
        check_flag("create_pr", create_pr)
        try:
            validate_repo_id(repo_id)
        except HFValidationError:
            raise MoDError(f'"{repo_id}" is not a repo id. Write NAME or OWNER/NAME.') from None
        if revision is not None and not revision.strip():
            raise MoDError("The revision is empty. Give a branch's name, or leave it out for main.")
        token = get_token() if token is None or token is True else token
        if not token:
            raise MoDError("Pushing needs a token with write access. Run `hf auth login`, or set HF_TOKEN.")
        if not (isinstance(token, str) and re.fullmatch("[!-~]+", token.strip())):  # the message must not show it
            raise MoDError("The token is not one word of ASCII characters. Run `hf auth login`, or correct HF_TOKEN.")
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
        api, additions, tried = self._api, _additions(files), False
        where: dict[str, Any] = {"repo_id": self.id, "revision": self.revision}

        def as_it_stands() -> tuple[list[str], str]:
            if CARD not in (old := api.list_repo_files(**where)):
                return old, card("")
            # Unless it is forced, a download that fails gives the cached card, which lacks any later edit.
            return old, card(read_card(Path(api.hf_hub_download(filename=CARD, force_download=True, **where))))

        def commit() -> CommitInfo:
            nonlocal additions, tried
            if tried:  # the Hub may have done it, and only the answer was lost
                if watch and (opened := watch.opened(additions, description)):
                    return opened
                additions = _additions(files)  # the client then sees what the repo has, and makes no second commit
            old, merged = as_it_stands()  # once more, so that an edit made during a long upload is seen
            self._upload(with_card := [*additions, CommitOperationAdd(CARD, merged.encode())])
            tried = True
            return api.create_commit(
                operations=[*with_card, *map(CommitOperationDelete, stale_files(old, files))],
                commit_message=message,
                commit_description=description,
                create_pr=self.create_pr,
                **where,
            )

        with self._explained(retry):
            _retried(lambda: self._validate(as_it_stands()[1]))
            _retried(lambda: self._upload(additions))
            watch = _retried(lambda: PullRequestWatch(api, self.id, message)) if self.create_pr else None
            done = _retried(commit)
        with self._explained(f"The commit was made: check {done.pr_url or done.commit_url}"):
            if lost := _retried(lambda: not_arrived(api, self.id, done.oid, additions)):
                raise ValueError(f"{abridged(lost)} did not arrive")
        return done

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
        check_not_ignored(additions)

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


def _additions(files: dict[str, Path | bytes]) -> list[CommitOperationAdd]:
    return [CommitOperationAdd(name, content) for name, content in files.items()]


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
