"""The error for a missing optional dependency."""

from collections.abc import Iterator
from contextlib import contextmanager

from unspeckle.core.exceptions import MissingDependencyError


@contextmanager
def require_extra(extra: str, feature: str) -> Iterator[None]:
    """Turn a failed import in the block into an error that names the command to run.

    Args:
        extra: The name of the optional dependency group in pyproject.toml.
        feature: What the user asked for, as the subject of the message.
    """
    try:
        yield
    except ModuleNotFoundError as error:
        raise MissingDependencyError(
            f"{feature} requires the package {error.name}; "
            f'in the source directory, run pip install ".[{extra}]"'
        ) from error
