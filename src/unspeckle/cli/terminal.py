"""Terminal output. Control characters are escaped, since messages quote the user's file names."""

import logging
import sys
import unicodedata
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import override

_ESCAPED_CATEGORIES = frozenset({"Cc", "Cf", "Cs", "Zl", "Zp"})
_logger = logging.getLogger("unspeckle")


def escape_control_characters(text: str) -> str:
    """Return `text` as one line, with each control character as a backslash escape."""
    return "".join(
        character.encode("unicode_escape").decode()
        if unicodedata.category(character) in _ESCAPED_CATEGORIES
        else character
        for character in text
    )


def print_line(text: str) -> None:
    """Print `text` as one line on standard output."""
    print(escape_control_characters(text), flush=True)  # a pipe may follow a live measurement


def print_diagnostic(severity: str, text: str) -> None:
    """Print `text` as one line on standard error, after a `severity` such as "warning"."""
    print(f"unspeckle: {severity}: {escape_control_characters(text)}", file=sys.stderr)


@contextmanager
def print_log_records(level: int) -> Iterator[None]:
    """Print Python warnings, and the library's log records from `level` up, as one line each."""
    handler = _DiagnosticHandler()
    previous_level = _logger.level
    _logger.addHandler(handler)
    _logger.setLevel(level)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _log_warning
            yield
    finally:
        _logger.setLevel(previous_level)
        _logger.removeHandler(handler)


class _DiagnosticHandler(logging.Handler):
    """Prints each distinct warning once, since a command may list or read one input twice."""

    def __init__(self) -> None:
        super().__init__()
        self._warnings: set[str] = set()

    @override
    def emit(self, record: logging.LogRecord) -> None:
        message = record.getMessage()
        if message not in self._warnings:
            print_diagnostic(record.levelname.lower(), message)
        if record.levelno >= logging.WARNING:
            self._warnings.add(message)


def _log_warning(message: Warning | str, *_location: object, **_options: object) -> None:
    _logger.warning("%s", message)
