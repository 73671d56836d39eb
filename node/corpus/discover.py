"""From the paths that the user gave to the files of the corpus, in an order that is the same on every machine."""

import logging
import os
import stat
import sysconfig
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from node.corpus.source import Source, identify, read_head
from node.corpus.text import not_text, unreadable
from protocol.errors import SwarmError

log = logging.getLogger(__name__)

_EXAMPLES = 3


def find_sources(paths: Sequence[Path], field: str, *, output: Sequence[Path] = ()) -> list[Source]:
    """Every file under `paths`, once. The folders in `output` are passed over when they lie inside one of them."""
    search = _Search(field, output)
    sources = [source for path in paths for source in search.named(path)]
    for reason, skipped in search.skipped.items():
        examples = ", ".join(map(str, skipped[:_EXAMPLES])) + (", ..." if len(skipped) > _EXAMPLES else "")
        log.warning("skipped %d (%s): %s", len(skipped), reason, examples)
    return sources


def standard_library() -> list[Source]:
    """The top-level modules of Python's standard library: a few megabytes of text that every installation has."""
    folder = Path(sysconfig.get_path("stdlib"))
    # These two describe the machine, and training text goes to every volunteer.
    modules = [path for path in folder.glob("*.py") if not path.name.startswith(("_sysconfigdata", "sitecustomize"))]
    if not modules:
        raise SwarmError("this Python has no standard library source to train on; give your own text with --data")
    return [Source(path, _status(path).st_size, "text") for path in sorted(modules)]


class _Search:
    def __init__(self, field: str, output: Sequence[Path]) -> None:
        self._field = field
        self._output = {_identity(_status(folder)) for folder in output if folder.is_dir()}
        # A file read twice would put held-out text among the training text, and a link can make a loop.
        self._seen: set[tuple[int, int]] = set()
        self.skipped: defaultdict[str, list[Path]] = defaultdict(list)

    def named(self, path: Path) -> list[Source]:
        """What the user named must yield text, where the same file found in a folder would only be skipped."""
        status = _status(path)
        if not self._is_new(path, status):
            return []
        if stat.S_ISDIR(status.st_mode):
            repeats = len(self.skipped.get("already included", ()))
            sources = list(self._walk(path))
            if not sources and repeats == len(self.skipped.get("already included", ())):
                raise SwarmError(
                    f"{path} holds no text files (hidden and binary ones are skipped); "
                    "name a folder of text, .jsonl, .gz or Parquet files"
                )
            return sources
        if not stat.S_ISREG(status.st_mode):
            raise SwarmError(f"{path} is a pipe or a device; save its text to a file and name that")
        found = identify(path, self._field)
        if found is None:
            raise not_text(path, read_head(path))
        return [Source(path, status.st_size, found)]

    def _walk(self, folder: Path) -> Iterator[Source]:
        try:
            paths = sorted(folder.iterdir())
        except OSError as error:
            raise unreadable(folder, error) from error
        for path in paths:
            if path.name.startswith("."):
                self.skipped["hidden"].append(path)
                continue
            status = _status(path)
            if _identity(status) in self._output:
                self.skipped["the run's own files"].append(path)
            elif stat.S_ISDIR(status.st_mode):
                if self._is_new(path, status):
                    yield from self._walk(path)
            elif not stat.S_ISREG(status.st_mode) or (found := identify(path, self._field)) is None:
                self.skipped["not text"].append(path)
            elif self._is_new(path, status):
                yield Source(path, status.st_size, found)

    def _is_new(self, path: Path, status: os.stat_result) -> bool:
        # Some network file systems number every file 0.
        if status.st_ino and _identity(status) in self._seen:
            self.skipped["already included"].append(path)
            return False
        self._seen.add(_identity(status))
        return True


def _status(path: Path) -> os.stat_result:
    try:
        return path.stat()
    except OSError as error:
        if isinstance(error, FileNotFoundError) and path.is_symlink():
            raise SwarmError(f"{path} is a link to a file that does not exist; repair or remove it") from error
        raise unreadable(path, error) from error


def _identity(status: os.stat_result) -> tuple[int, int]:
    return status.st_dev, status.st_ino
