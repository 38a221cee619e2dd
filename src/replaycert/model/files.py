"""A model's files, in a folder or on the hub."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from huggingface_hub import snapshot_download
from huggingface_hub.errors import GatedRepoError, LocalEntryNotFoundError, RevisionNotFoundError

from replaycert.defaults import model_name, require_findable
from replaycert.errors import BadInput
from replaycert.wire.encoding import hasher

SPARE_FILES = "merges.txt", "vocab.json", "tokenizer.model", "chat_template.json"
"""Beside a tokenizer.json these change nothing, and transformers may leave them out of a cache."""


class Files:
    def __init__(self, name: str, revision: str | None, *patterns: str) -> None:
        """Fetches the files that match. Later ones come from the same revision."""
        self.name = model_name(name)
        self._is_local = Path(name).is_dir()
        require_findable(name)
        self.revision = revision
        self.folder = self.fetch(*patterns)
        self.revision = None if self._is_local else self.folder.name

    def fetch(self, *patterns: str) -> Path:
        if self._is_local:
            return Path(self.name)
        at = f" at the revision {self.revision!r}" if self.revision else ""
        with refusing(f"cannot find the model {self.name!r} as a folder or on the hub{at}"):
            try:
                return self._download(patterns)
            except GatedRepoError as error:
                raise ModelRefused(
                    f"the model {self.name!r} is gated. Ask for access on its page of the hub, "
                    "and then run `hf auth login` or set HF_TOKEN"
                ) from error
            except RevisionNotFoundError as error:
                raise ModelRefused(
                    f"the model {self.name!r} has no revision {self.revision!r}"
                ) from error

    def _download(self, patterns: Sequence[str]) -> Path:
        download = partial(snapshot_download, self.name, revision=self.revision)
        try:
            return Path(download(allow_patterns=list(patterns)))
        except LocalEntryNotFoundError:  # offline, and the cache lacks a file
            needed = [pattern for pattern in patterns if pattern not in SPARE_FILES]
            if len(needed) < len(patterns):
                folder = Path(download(allow_patterns=needed))
                if (folder / "tokenizer.json").exists():
                    return folder
            raise

    def has(self, *names: str) -> bool:
        return any((self.folder / name).exists() for name in names)

    def contents(self, *names: str) -> dict[str, bytes]:
        """Of those that exist."""
        return {name: (self.folder / name).read_bytes() for name in names if self.has(name)}


def commit_of(name: str, revision: str) -> str | None:
    """The commit that a branch, a tag or a short hash stands for now."""
    return Files(name, revision, "config.json", "adapter_config.json").revision


class ModelRefused(BadInput):
    """Its message is whole already."""


def hash_files(contents: dict[str, bytes]) -> bytes:
    files = hasher("files")
    for name, content in contents.items():
        files.update(f"{name} {len(content)}\n".encode() + content)
    return files.digest()


@contextmanager
def refusing(what: str) -> Iterator[None]:
    """The hub and transformers raise many unrelated types for one cause: files they cannot use."""
    try:
        yield
    except ModelRefused:
        raise
    except Exception as error:
        lines = [line for line in str(error).splitlines() if line.strip()]
        raise ModelRefused(f"{what}: {lines[0] if lines else type(error).__name__}") from error
