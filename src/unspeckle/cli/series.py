"""What the commands that process many frames share: progress, output names and the exit status."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from cyclopts import Parameter

from unspeckle.cli.terminal import print_diagnostic, print_line
from unspeckle.io.formats import split_variable

if TYPE_CHECKING:
    from unspeckle.workflows.series.runs import ProgressCallback

MISSING_STATUS = 3  # the exit status if some inputs have no result
Scheduler = Annotated[
    str | None,
    Parameter(help="The address of a Dask scheduler, for many frames. Default: local threads."),
]
_MAX_PRINTED_REASONS = 20


@contextmanager
def show_progress() -> Iterator[ProgressCallback]:
    """Yield a callback that draws a progress bar on standard error."""
    from rich.console import Console
    from rich.progress import Progress

    progress = Progress(console=Console(stderr=True), refresh_per_second=2)
    task = progress.add_task("")

    def update_progress(stage: str, completed_count: int, task_count: int) -> None:
        progress.start()  # not before the first stage, so that an early error stays one line
        progress.update(task, description=stage, completed=completed_count, total=task_count)

    try:
        yield update_progress
    finally:
        if progress.live.is_started:
            progress.stop()


def report_output(
    output: Path, missing: Mapping[int, str], missing_count: int | None = None
) -> int:
    """Print the output's name and the inputs that have no result, and return the exit status.

    Args:
        output: The file or directory that was written.
        missing: The reason for each frame or file that has no result, by index.
        missing_count: Their number, if `missing` does not list them all.
    """
    for index, reason in sorted(missing.items())[:_MAX_PRINTED_REASONS]:
        print_diagnostic("warning", f"no result for index {index}: {reason}")
    if missing_count is None:
        missing_count = len(missing)
    print_line(f"wrote {output}" + (f", with {missing_count} missing" if missing_count else ""))
    return MISSING_STATUS if missing_count else 0


def get_sibling_path(file: Path, suffix: str) -> Path:
    """Return the path of `file` with its extension, and any :VARIABLE, replaced by `suffix`."""
    file = split_variable(file)[0]
    return file.with_name(file.stem + suffix)


def get_default_directory(source: str, suffix: str) -> Path:
    """Return a sibling of the directory `source`; for a pattern, one in the working directory."""
    path = Path(source).resolve()
    return path.with_name(path.name + suffix) if path.is_dir() else Path(suffix.lstrip("_"))


def is_directory_output(output: Path) -> bool:
    """Return whether `output` names a directory with one file for each input."""
    return not output.suffix or (output.is_dir() and output.suffix.lower() != ".zarr")
