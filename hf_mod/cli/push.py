from typing import Annotated

from typer import Argument, Option

from hf_mod.cli import options
from hf_mod.cli.tables import say

PushToHub = Annotated[str | None, Option(metavar="REPO_ID", help="Push the result to this repo on the Hub.")]
Private = Annotated[bool, Option("--private", help="Create the repo private, and refuse one that is public.")]
Revision = Annotated[str | None, Option(help="The branch to push to. [default: main]")]


def command(
    model: options.Model,
    repo_id: Annotated[str, Argument(metavar="REPO_ID", help="NAME or OWNER/NAME. A new repo is created.")],
    private: Private = False,
    revision: Revision = None,
) -> None:
    """Upload a converted model to the Hub, with its tokenizer, code and card."""
    from hf_mod.hub import push

    say(push(model, repo_id, private=private, revision=revision).commit_url)
