"""What has really reached a repo. The Hub can drop files without an error, and can do a commit without answering."""

from huggingface_hub import CommitInfo, CommitOperationAdd, HfApi, RepoFile

from hf_mod.checkpoint.stored import abridged


def check_not_ignored(additions: list[CommitOperationAdd]) -> None:
    """Once the Hub has been asked about them. The client would commit the others, and say nothing."""
    if ignored := [addition.path_in_repo for addition in additions if addition._should_ignore]:
        raise ValueError(
            f"its .gitignore makes the Hub drop {abridged(ignored)}, so nothing was committed. "
            "Remove those rules from the repo's .gitignore"
        )


def not_arrived(api: HfApi, repo_id: str, revision: str, additions: list[CommitOperationAdd]) -> list[str]:
    """The files that this revision lacks. Weights, and whatever else is stored apart, must have their hash too."""
    tree = api.list_repo_tree(repo_id, recursive=True, revision=revision)
    files = {file.path: file for file in tree if isinstance(file, RepoFile)}
    return [
        addition.path_in_repo
        for addition in additions
        if (file := files.get(addition.path_in_repo)) is None
        or (file.lfs is not None and file.lfs.sha256 != addition.upload_info.sha256.hex())
    ]


class PullRequestWatch:
    """Made before a commit that opens a pull request, to find that one if the answer is lost."""

    def __init__(self, api: HfApi, repo_id: str, title: str) -> None:
        self._api, self._repo_id, self._title = api, repo_id, title
        self._earlier = self._open_ones()

    def _open_ones(self) -> dict[int, str]:
        found = self._api.get_repo_discussions(self._repo_id, discussion_type="pull_request", discussion_status="open")
        return {each.num: each.url for each in found if each.title.strip() == self._title.strip()}

    def opened(self, additions: list[CommitOperationAdd], description: str | None) -> CommitInfo | None:
        """A new one of this title that holds these files."""
        api, repo_id = self._api, self._repo_id
        for number, url in self._open_ones().items():
            if number not in self._earlier and not not_arrived(api, repo_id, ref := f"refs/pr/{number}", additions):
                oid = api.repo_info(repo_id, revision=ref).sha or ref
                commit_url = f"{api.endpoint}/{repo_id}/commit/{oid}"
                return CommitInfo(commit_url, self._title, description or "", oid, api.endpoint, url)
        return None
