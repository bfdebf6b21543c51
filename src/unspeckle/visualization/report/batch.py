"""Inspect files and write their reports: the work of `unspeckle inspect`."""

import json
import os
import re
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from unspeckle.core.exceptions import InputError, OutputExistsError, UnspeckleError
from unspeckle.inspection.indications import Indication
from unspeckle.inspection.verdict import ExitStatus, Verdict
from unspeckle.io.output import check_outputs, lock_output, translate_write_errors
from unspeckle.io.writing import check_format
from unspeckle.visualization.report.pages import (
    REPORT_SUFFIXES,
    list_report_files,
    write_index,
    write_part_files,
)
from unspeckle.visualization.report.records import PartLabel, Record, build_error_record
from unspeckle.workflows.inspection.batch import Batch, plan_batch
from unspeckle.workflows.inspection.options import Files

type ProgressCallback = Callable[[str, int, int], None]

_PAGE_NUMBER_PATTERN = re.compile(r"\d{4,5}")


@dataclass(frozen=True)
class PartSummary:
    """The result for one part of a batch, without its maps.

    Attributes:
        name: Of its input.
        serial_number: As in the tables.
        verdict: `inconclusive` if its input caused an error.
        summary: The verdict and its grounds, in one line.
        indications: The most significant first.
        exit_status: What the command would return for this part alone.
        report: Its HTML page; None if its input caused an error.
    """

    name: str
    serial_number: str
    verdict: Verdict
    summary: str
    indications: list[Indication]
    exit_status: ExitStatus
    report: Path | None


@dataclass(frozen=True)
class BatchResult:
    """The `parts` of a batch, in the order of the input."""

    parts: list[PartSummary]

    @property
    def exit_status(self) -> ExitStatus:
        """The highest exit status of the parts."""
        return max(part.exit_status for part in self.parts)


def inspect_batch(
    source: Files,
    output: str | os.PathLike[str],
    *,
    serial_numbers: Sequence[str] | None = None,
    part: str = "",
    operator: str = "",
    load: str = "",
    notes: str = "",
    overwrite: bool = False,
    report: ProgressCallback | None = None,
    **settings: Any,
) -> BatchResult:
    """Inspect the parts in some files, and write their reports with one CSV and one JSON file.

    Each map is a part of its own, unless `settings` say that the files show one part. In a batch
    of several, a map that cannot be read is inconclusive. Earlier reports stay until the new ones
    are complete.

    Args:
        source: A map, a result or a stack; a directory or a pattern; or a list of those.
        output: The .html page. For several parts it is an index of the directory OUTPUT_reports.
        serial_numbers: One for each part. Default: the name of its file.
        part: Text for the reports.
        operator: Text for the reports.
        load: Text for the reports.
        notes: Text for the reports.
        overwrite: Replace the reports of an earlier run, and delete those that are left over.
        report: Called with a stage's name, the number of parts done and their total.
        **settings: Those of `inspect_part`. The files are one part with `after`, the files of the
            second state; with `series` or `frames_per_state`; and with `same_part=True` or a list
            of `offsets`, `shears`, `masks` or `reference_parts` as for `inspect_views`.
    """
    output = Path(output)
    check_format(output, (".html",))
    batch = plan_batch(source, **settings)
    part_count = len(batch.names)
    if serial_numbers is not None and len(serial_numbers) != part_count:
        raise InputError(
            f"give one serial number for each of {part_count} parts, got {len(serial_numbers)}"
        )
    directory = output.with_name(f"{output.stem}_reports")
    pages = [output]
    if part_count > 1:
        pages = [directory / f"{number:04d}.html" for number in range(1, part_count + 1)]
    labels = [
        PartLabel(
            serial_numbers[index] if serial_numbers else stem, name, part, operator, load, notes
        )
        for index, (name, stem) in enumerate(batch.names)
    ]
    with lock_output(output):
        if part_count > 1 and directory.exists() and not directory.is_dir():
            raise OutputExistsError(f"{directory} is a file; name another output")
        outputs = [
            file for page in dict.fromkeys([*pages, output]) for file in list_report_files(page)
        ]
        earlier_reports = list(_find_earlier_reports(directory))
        existing = [path for path in (*reversed(outputs), *earlier_reports) if path.exists()]
        check_outputs(existing, overwrite=overwrite, inputs=batch.input_paths)
        with _create_staging_directory(output) as staging_directory:
            parts = _write_reports(batch, labels, pages, staging_directory, output, report)
            if not overwrite:  # a file may have appeared during the run
                check_outputs([path for path in outputs if path.exists()], overwrite=False)
            _publish_reports(staging_directory, output, directory, earlier_reports)
    return BatchResult(parts)


def _write_reports(
    batch: Batch,
    labels: list[PartLabel],
    pages: list[Path],
    staging_directory: Path,
    output: Path,
    report: ProgressCallback | None,
) -> list[PartSummary]:
    """Write `pages` and their index `output`, with `staging_directory` in place of its parent."""
    parts = []
    records = []
    errors = []
    for label, page, outcome in zip(labels, pages, batch.iterate_outcomes(), strict=True):
        if isinstance(outcome, UnspeckleError):
            errors.append(outcome)
            record = build_error_record(str(outcome), label)
            record["report"] = None
            parts.append(_summarize_part(record, [], ExitStatus.INCONCLUSIVE, None))
        else:
            link = page.relative_to(output.parent)
            with translate_write_errors(output):
                (staging_directory / link.parent).mkdir(exist_ok=True)
            record = write_part_files(staging_directory / link, outcome, label, overwrite=False)
            record["report"] = link.as_posix()
            parts.append(_summarize_part(record, outcome.indications, outcome.exit_status, page))
        records.append(record)
        if report and len(pages) > 1:
            report("inspecting", len(parts), len(pages))
    if len(errors) == len(pages):
        raise errors[0]
    if len(pages) > 1:
        shared_label = replace(labels[0], file="", serial_number="")
        write_index(staging_directory / output.name, records, shared_label, overwrite=False)
    return parts


def _summarize_part(
    record: Record, indications: list[Indication], exit_status: ExitStatus, page: Path | None
) -> PartSummary:
    return PartSummary(
        name=record["file"],
        serial_number=record["serial_number"],
        verdict=record["verdict"],
        summary=record["summary"],
        indications=indications,
        exit_status=exit_status,
        report=page,
    )


def _find_earlier_reports(directory: Path) -> Iterator[Path]:
    """Yield the files of `directory` that are reports of unspeckle. Other files are the user's."""
    for path in directory.glob("*.json"):
        if not _PAGE_NUMBER_PATTERN.fullmatch(path.stem):
            continue
        try:
            is_report = "model_sha256" in json.loads(path.read_bytes())["settings"]
        except OSError, ValueError, KeyError, TypeError:
            continue
        if is_report:
            yield from filter(Path.exists, map(path.with_suffix, REPORT_SUFFIXES))


@contextmanager
def _create_staging_directory(output: Path) -> Iterator[Path]:
    """Yield an empty hidden directory beside `output`, whose lock the caller holds."""
    directory = output.with_name(f".{output.name}.partial")
    with translate_write_errors(output):
        if directory.exists():  # left by a run that was killed
            shutil.rmtree(directory)
        directory.mkdir()
    try:
        yield directory
    finally:
        shutil.rmtree(directory, ignore_errors=True)


def _publish_reports(
    staging_directory: Path, output: Path, directory: Path, earlier_reports: list[Path]
) -> None:
    """Replace the earlier run. Its index goes first and the new one last, so none is ever wrong."""
    with translate_write_errors(output):
        for path in (*list_report_files(output), *earlier_reports):
            path.unlink(missing_ok=True)
        staged_pages = staging_directory / directory.name
        if staged_pages.exists():
            directory.mkdir(exist_ok=True)
            for path in list(staged_pages.iterdir()):
                path.move_into(directory)
        elif earlier_reports:
            with suppress(OSError):  # it holds files of the user
                directory.rmdir()
        for path in reversed(list_report_files(output)):
            (staging_directory / path.name).replace(path)
