"""Decoding text as people save it: UTF-8, UTF-16, UTF-32 or Windows-1252, with any line ending."""

import codecs
import io
import logging
import re
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path

from protocol.errors import SwarmError

log = logging.getLogger(__name__)

HEAD_BYTES = 2**13
MAX_SMALL_FILE_BYTES = 2**20

# UTF-32 comes first, since its little-endian mark begins with UTF-16's.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32-le"),
    (codecs.BOM_UTF32_BE, "utf-32-be"),
    (codecs.BOM_UTF16_LE, "utf-16-le"),
    (codecs.BOM_UTF16_BE, "utf-16-be"),
    (codecs.BOM_UTF8, "utf-8"),
)
_CONTROL = re.compile("[\x00-\x06\x0e-\x19\x1c-\x1f]")
_ASCII = bytes(range(128))
_PRINTABLE = bytes(range(32, 127)) + b"\t\r\n"
_CONVERT = "save it as UTF-8, or convert it with iconv"


def read_text(path: Path, *, max_bytes: int = MAX_SMALL_FILE_BYTES) -> str:
    """The whole of a small file, such as a manifest or an invite."""
    try:
        with path.open("rb") as file:
            data = file.read(max_bytes + 1)
    except OSError as error:
        raise unreadable(path, error) from error
    if len(data) > max_bytes:
        raise SwarmError(f"{path} is larger than {max_bytes / 2**20:g} MiB; check that it is the file you meant")
    return "".join(decode([data], path))


def unreadable(path: Path, error: OSError) -> SwarmError:
    if isinstance(error, FileNotFoundError | NotADirectoryError):
        return SwarmError(f"{path} does not exist; check the path")
    if isinstance(error, IsADirectoryError):
        return SwarmError(f"{path} is a folder; name a file")
    return SwarmError(f"cannot read {path}: {error.strerror or error}; check the file and its permissions")


def not_text(path: Path, head: bytes) -> SwarmError:
    if b"\0" in head and len(_CONTROL.findall(head.decode("latin-1"))) == head.count(0):
        line = 1 + head.count(b"\n", 0, head.index(0))
        return SwarmError(f"{path}, line {line}: a NUL byte, as in binary data; if it is text, remove the NULs")
    return SwarmError(f"{path} holds binary data, not text; unpack it, or export its text as UTF-8")


def sniff(head: bytes) -> str | None:
    """The encoding that a file's first bytes suggest, or None for binary data. "utf-8" may yet prove Windows-1252."""
    head = head[:HEAD_BYTES]
    for mark, encoding in _MARKS:
        if head.startswith(mark):
            return encoding
    if b"\0" not in head:
        # Compressed data is one tenth control codes, while text may have a stray one.
        return "utf-8" if len(_CONTROL.findall(head.decode("latin-1"))) <= 1 + len(head) // 32 else None
    # Narrow text with a stray NUL also decodes as UTF-16, to ideographs. Read as it stands, nearly all of it prints,
    # or it is sound UTF-8.
    if len(head.translate(None, _PRINTABLE)) < len(head) // 5:
        return None
    valid, invalid = _utf8_votes(head)
    if valid > 1 and not invalid:
        return None
    scores = {name: _score(head, name) for name in ("utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be")}
    best = max(scores, key=scores.__getitem__)
    return best if any(scores[best]) else None


def _score(head: bytes, encoding: str) -> tuple[int, int]:
    """How much white space, then how much ASCII, `head` holds in a wide encoding. None of either if it is not text."""
    try:
        text = codecs.getincrementaldecoder(encoding)().decode(head)
    except UnicodeDecodeError:
        return 0, 0
    if _CONTROL.search(text):
        return 0, 0
    return sum(map(text.count, " \r\n")), len(text.encode("ascii", "ignore"))


def decode(blocks: Iterable[bytes], path: Path) -> Iterator[str]:
    """A file's text in pieces, with "\\n" for line ends. The first block must hold HEAD_BYTES, or the whole file."""
    blocks = iter(blocks)
    head = next(blocks, b"")
    encoding = sniff(head)
    if encoding is None:
        raise not_text(path, head[:HEAD_BYTES])
    decoder = _Decoder(path, encoding, undecided=encoding == "utf-8" and not head.startswith(codecs.BOM_UTF8))
    for block in chain([head], blocks):
        yield decoder.feed(block)
    yield decoder.feed(b"", final=True)


class _Decoder:
    """ASCII reads the same in UTF-8 and Windows-1252, so the choice can wait for the first block that is not ASCII."""

    def __init__(self, path: Path, encoding: str, *, undecided: bool) -> None:
        self._path = path
        self._encoding = encoding
        self._undecided = undecided
        self._characters = codecs.getincrementaldecoder(encoding)()
        self._newlines = io.IncrementalNewlineDecoder(None, translate=True)
        self._line = 1

    def feed(self, block: bytes, *, final: bool = False) -> str:
        if self._undecided:
            block = self._decide(block, final)
        if self._encoding == "cp1252":
            self._check_western(block)
        try:
            text = self._characters.decode(block, final)
        except UnicodeDecodeError as error:
            raise self._invalid(error) from None
        self._undecided &= text.isascii()
        # Byte order marks are dropped everywhere, since files joined with `cat` have them in the middle.
        text = self._newlines.decode(text.replace("\ufeff", ""), final)
        self._line += text.count("\n")
        return text

    def _decide(self, block: bytes, final: bool) -> bytes:
        """Change to Windows-1252 if `block` is mostly not UTF-8. Returns the bytes that are left to decode."""
        unread = self._characters.getstate()[0] + block
        valid, invalid = _utf8_votes(unread, final)
        if invalid <= valid:
            return block
        self._check_western(unread)
        log.warning("%s is not UTF-8; reading it as Windows-1252 (Latin-1)", self._path)
        self._encoding, self._undecided = "cp1252", False
        self._characters = codecs.getincrementaldecoder("cp1252")()
        return unread

    def _check_western(self, block: bytes) -> None:
        """Nearly any bytes decode as Windows-1252, so refuse those that are far more likely to be something else."""
        valid, invalid = _utf8_votes(block)
        if valid > invalid + 1:
            cause = "UTF-8 text follows text in another encoding"
        elif len(block.translate(None, _ASCII)) > 8 + len(block) // 3:
            cause = "the text is in neither UTF-8, UTF-16 nor Windows-1252"
        else:
            return
        line = self._line + block.count(b"\n", 0, len(block) - len(block.lstrip(_ASCII)))
        raise SwarmError(f"{self._path}, line {line}: {cause}; {_CONVERT}")

    def _invalid(self, error: UnicodeDecodeError) -> SwarmError:
        before = error.object[: error.start].decode(self._encoding, "replace")
        line = self._line + self._newlines.decode(before, True).count("\n")
        expected = "UTF-8 or Windows-1252" if self._encoding == "cp1252" else self._encoding.upper()
        return SwarmError(
            f"{self._path}, line {line}: byte 0x{error.object[error.start]:02X} is not valid {expected}; "
            f"repair that line, or {_CONVERT}"
        )


def _utf8_votes(block: bytes, final: bool = False) -> tuple[int, int]:
    """How many sequences beyond ASCII are valid UTF-8, and how many are not."""
    if block.isascii():
        return 0, 0
    whole = codecs.utf_8_decode(block, "ignore", final)[0]
    valid = len(whole) - len(whole.encode("ascii", "ignore"))
    return valid, len(codecs.utf_8_decode(block, "replace", final)[0]) - len(whole)
