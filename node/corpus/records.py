"""The chosen field of each record in a JSON Lines or Parquet file."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path

from node.corpus.source import BLOCK_BYTES, Advance, Source
from protocol.errors import SwarmError

MAX_RECORD_CHARACTERS = 2**25
"""A record is parsed whole, so this is what bounds memory. The longest books are a third of it."""

_BATCH_ROWS = 128
# Not strict, since a raw tab inside a string is common and has only one meaning.
_JSON = json.JSONDecoder(strict=False)


def read_jsonl(text: Iterable[str], path: Path, field: str) -> Iterator[str | None]:
    for number, line in _lines(text, path):
        if line and not line.isspace():
            yield _field_of(line, field, f"{path}, line {number}")


def _lines(text: Iterable[str], path: Path) -> Iterator[tuple[int, str]]:
    number, size = 1, 0
    parts: list[str] = []
    for piece in text:
        # Not splitlines(): JSON allows U+2028 and its like inside a string.
        *complete, rest = piece.split("\n")
        if size + len(complete[0] if complete else rest) > MAX_RECORD_CHARACTERS:
            raise SwarmError(
                f"{path}, line {number}: the record is longer than {MAX_RECORD_CHARACTERS:,} characters; "
                "split it, or save its text as a plain file"
            )
        for end in complete:
            yield number, "".join([*parts, end])
            number, size, parts = number + 1, 0, []
        parts.append(rest)
        size += len(rest)
    yield number, "".join(parts)


def _field_of(line: str, field: str, place: str) -> str | None:
    try:
        record = _JSON.decode(line)
    except (ValueError, RecursionError) as error:
        cause = f"{error.msg}: column {error.colno}" if isinstance(error, json.JSONDecodeError) else "too complex"
        raise SwarmError(f"{place}: not valid JSON ({cause}); write one whole JSON object on each line") from None
    if not isinstance(record, dict):
        raise SwarmError(f'{place}: not a JSON object; write one on each line, such as {{"{field}": "..."}}')
    if field not in record:
        raise _no_field(place, field, record)
    value = record[field]
    if value is None:
        return None
    if not isinstance(value, str):
        raise _not_a_string(place, field, type(value).__name__)
    try:
        value.encode()
    except UnicodeEncodeError as error:
        escape = f"\\u{ord(value[error.start]):04x}"
        raise SwarmError(f"{place}: {escape} is half of a surrogate pair; remove it or complete it") from None
    return value


def read_parquet(source: Source, field: str, advance: Advance) -> Iterator[str | None]:
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError:
        raise SwarmError(
            f"{source.path} is Parquet, which needs pyarrow; run `pip install '.[parquet]'` in a clone"
        ) from None
    row = 0
    try:
        # Without a buffer size, or with pre-buffering, pyarrow loads whole row groups, and one may be the whole file.
        with pyarrow.parquet.ParquetFile(source.path, buffer_size=BLOCK_BYTES, pre_buffer=False) as file:
            if field not in file.schema_arrow.names:
                raise _no_field(str(source.path), field, file.schema_arrow.names)
            rows = file.metadata.num_rows
            for batch in file.iter_batches(_BATCH_ROWS, columns=[field], use_threads=False):
                for cell in batch.column(0):
                    row += 1
                    value = cell.as_py()
                    # Older writers do not mark their strings as such.
                    if isinstance(value, bytes):
                        value = value.decode()
                    if not isinstance(value, str | None):
                        raise _not_a_string(f"{source.path}, row {row}", field, type(value).__name__)
                    yield value
                advance(source.size_bytes * row // rows)
    except UnicodeDecodeError:
        raise SwarmError(f"{source.path}, row {row}: {field!r} is not UTF-8 text; write it as a string") from None
    except (pyarrow.ArrowException, OSError) as error:
        cause = " ".join(str(error).split())[:200]
        raise SwarmError(f"{source.path} is not readable Parquet ({cause}); download or write it again") from error


def _no_field(place: str, field: str, present: Iterable[str]) -> SwarmError:
    names = ", ".join(map(repr, present))[:200] or "no fields"
    return SwarmError(f"{place}: no field {field!r} (found {names}); choose the one that holds the text with --field")


def _not_a_string(place: str, field: str, kind: str) -> SwarmError:
    return SwarmError(f"{place}: field {field!r} is of type {kind}, not text; choose another with --field")
