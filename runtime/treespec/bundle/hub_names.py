"""Reading the name of a model on the Hugging Face hub: an id with any tag and revision, or the address of a page."""

import re
from dataclasses import dataclass
from urllib.parse import quote, unquote

from treespec.bundle.short_names import explain_unknown_name
from treespec.errors import TreespecError

MAIN = "main"

_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
_REVISION = re.compile(r"\w[\w.+=,-]*(/\w[\w.+=,-]*)*", re.ASCII)
_TAG = re.compile(r"\w[\w.+=,() -]*(/\w[\w.+=,() -]*)*")  # a few words, or the path of a file
_ADDRESS = re.compile(r"(?:https?://)?(?:www\.)?(?:huggingface|hf)\.co/(?P<path>[^?#]*)(?:[?#].*)?", re.IGNORECASE)
_OTHER_PAGES = ("collections", "datasets", "docs", "papers", "spaces")
_LONGEST_NAME = 199


@dataclass(frozen=True)
class HubModel:
    """A repository on the hub, at a revision. As a string, it is the name that a bundle records."""

    repository: str
    revision: str = MAIN
    tag: str | None = None  # chooses a GGUF file: its name, or in upper case some words of it, such as Q4_K_M

    def __str__(self) -> str:
        tag = f":{self.tag}" if self.tag else ""
        return self.repository + tag + ("" if self.revision == MAIN else f"@{self.revision}")

    @classmethod
    def of(cls, recorded: str) -> "HubModel":
        """Return the model whose string this is."""
        name, _, revision = recorded.partition("@")
        repository, _, tag = name.partition(":")
        return cls(repository, revision or MAIN, tag or None)

    @property
    def label(self) -> str:
        """The name in a form that can be a folder's."""
        tag = f"+{quote(self.tag, safe='')}" if self.tag else ""
        revision = "" if self.revision == MAIN else f"@{quote(self.revision, safe='')}"
        return self.repository.replace("/", "--") + tag + revision


def parse_hub_name(name: str) -> HubModel | None:
    """Return the model that `name` stands for, or None if it has none of the forms of a name on the hub.

    Raise if it is plainly meant as such a name, but treespec cannot use it.
    """
    if address := _ADDRESS.fullmatch(name.strip()):
        repository, revision, tag = _split_address(name, address["path"])
    elif re.match(r"https?://", name, re.IGNORECASE):
        raise TreespecError(
            f"{name} is not an address on huggingface.co. Pass an id like owner/name. For a mirror, set HF_ENDPOINT."
        )
    else:
        repository, revision, tag = _split_name(name)
    if not _ID.fullmatch(repository):
        return None
    if tag is not None and "/" not in repository:
        if len(repository) == 1 or "/" in tag or "\\" in tag:  # a path, as on a drive of Windows
            return None
        raise TreespecError(explain_unknown_name(name))
    if tag is not None and not _TAG.fullmatch(tag):
        raise TreespecError(f"{name} has no valid tag. Name a GGUF file or its type, as in {repository}:Q4_K_M.")
    if not _REVISION.fullmatch(revision):
        raise TreespecError(f"{name} has no valid revision. Name a branch, a tag or a commit, as in {repository}@main.")
    if tag and not tag.lower().endswith(".gguf"):
        tag = None if tag.lower() == "latest" else tag.upper()  # Ollama shows a name without a tag with :latest
    model = HubModel(repository, revision, tag)
    return model if len(model.label) <= _LONGEST_NAME else None


def _split_name(name: str) -> tuple[str, str, str | None]:
    """Return the repository, the revision and the tag. The last two may come in either order."""
    repository, has_revision, revision = name.partition("@")
    if ":" in repository:
        repository, has_tag, tag = repository.partition(":")
    else:
        revision, has_tag, tag = revision.partition(":")
    return repository, revision if has_revision else MAIN, tag if has_tag else None


def _split_address(address: str, path: str) -> tuple[str, str, str | None]:
    """Return the repository, the revision and the tag of a page on the hub. A GGUF file's page has its name as tag."""
    parts = [unquote(part) for part in path.split("/") if part]
    repository, revision, tag = _split_name("/".join(parts[:2]))
    if len(parts) < 2 or parts[0] in _OTHER_PAGES or not _ID.fullmatch(repository):
        raise TreespecError(f"{address} is not a model's page. Pass one like https://huggingface.co/owner/name.")
    if tag is not None:
        return _split_name("/".join(parts))
    if len(parts) < 4 or parts[2] not in ("tree", "blob", "resolve", "raw", "commit", "commits"):
        return repository, revision, None
    end = 6 if parts[3] == "refs" else 4  # a pull request's revision is refs/pr/NUMBER
    revision, inside = "/".join(parts[3:end]), parts[end:]
    if inside and inside[-1].lower().endswith(".gguf"):
        return repository, revision, "/".join(inside)
    if folders := inside if parts[2] == "tree" else inside[:-1]:
        raise TreespecError(
            f"{address} is inside the folder {'/'.join(folders)}, and treespec downloads only a model at the top of a "
            "repository. Download that folder with `hf download`, and pass its path. For GGUF, pass a file's address."
        )
    return repository, revision, None
