"""Text files in the encodings that editors and spreadsheets write."""

import re
from pathlib import Path

from unspeckle.core.exceptions import InputError

MAX_TEXT_BYTES = 2**29


def decode_text(content: bytes) -> str | None:
    """Decode UTF-8, UTF-16 or Windows-1252 `content`, with LF line endings. None if not text."""
    from charset_normalizer import from_bytes

    match = from_bytes(content, cp_isolation=["utf_8", "utf_16", "cp1252"]).best()
    return None if match is None else re.sub(r"\r\n?", "\n", str(match))


def read_text(path: Path, limit: int = MAX_TEXT_BYTES) -> str:
    """Read the text file at `path`, which may have up to `limit` bytes."""
    if path.stat().st_size > limit:
        raise InputError(f"{path.name} is past the limit of {limit:,} bytes for this kind of text")
    text = decode_text(path.read_bytes())
    if text is None:
        raise InputError(f"{path.name} is not text; save it as UTF-8")
    return text
