"""The documents in a file: all of a text file is one, and so is each record of JSON Lines or Parquet."""

import logging
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing

from node.corpus.records import read_jsonl, read_parquet
from node.corpus.source import BLOCK_BYTES, Advance, Source, read_blocks
from node.corpus.text import decode

log = logging.getLogger(__name__)

Document = Iterable[str]
"""Text in pieces of bounded size, to be read before the next document is asked for. If not empty, it ends a line."""


def read_documents(source: Source, field: str, advance: Advance) -> Iterator[Document]:
    if source.format == "text":
        yield _ending_a_line(decode(read_blocks(source.path, advance), source.path))
        return
    empty = 0
    for record in _read_records(source, field, advance):
        if record:
            text = record.replace("\ufeff", "").replace("\r\n", "\n").replace("\r", "\n")
            yield _ending_a_line(text[start : start + BLOCK_BYTES] for start in range(0, len(text), BLOCK_BYTES))
        else:
            empty += 1
    if empty:
        log.info("%s: skipped %d records whose %r is null or empty", source.path, empty, field)


def check_first_record(source: Source, field: str) -> None:
    """Find a wrong field or a missing library now, and not after hours spent on the files before this one."""
    if source.format != "text":
        with closing(_read_records(source, field, lambda _: None)) as records:
            next(records, None)


def _read_records(source: Source, field: str, advance: Advance) -> Generator[str | None]:
    if source.format == "parquet":
        yield from read_parquet(source, field, advance)
    else:
        yield from read_jsonl(decode(read_blocks(source.path, advance), source.path), source.path, field)


def _ending_a_line(pieces: Iterable[str]) -> Iterator[str]:
    """Keeps one document's last word from running into the next one's first."""
    last = "\n"
    for piece in filter(None, pieces):
        yield piece
        last = piece[-1]
    if last != "\n":
        yield "\n"
