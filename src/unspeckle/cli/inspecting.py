"""The command that inspects parts and writes their reports."""

from pathlib import Path
from typing import Annotated, Literal

from cyclopts import Parameter

from unspeckle.cli.options import Channel, Overwrite, Period, Variable
from unspeckle.cli.series import show_progress
from unspeckle.cli.startup import preload_network
from unspeckle.cli.terminal import print_diagnostic, print_line
from unspeckle.core.exceptions import InputError
from unspeckle.inspection.detection import DEFAULT_MINIMUM_COVERAGE

Text = Annotated[str | None, Parameter(allow_leading_hyphen=True)]
Texts = Annotated[list[str] | None, Parameter(allow_leading_hyphen=True)]
Files = Annotated[list[str] | None, Parameter(consume_multiple=True)]


def inspect(
    *files: str,
    before: Files = None,
    after: Files = None,
    output: Annotated[Path, Parameter(alias="-o")] = Path("report.html"),
    setup: Path | None = None,
    pixel_size: Text = None,
    shear: Texts = None,
    mask: list[Path] | None = None,
    acceptance_size: Text = None,
    acceptance_area: Text = None,
    acceptance_spacing: Text = None,
    minimum_coverage: float = DEFAULT_MINIMUM_COVERAGE,
    reference_part: list[Path] | None = None,
    same_part: Annotated[bool, Parameter(show_default=False)] = False,
    offset: Texts = None,
    series: Literal["totals", "increments", "first", "consecutive"] | None = None,
    frames_per_state: int | None = None,
    steps: Text = None,
    serial_number: Texts = None,
    part: Text = None,
    operator: Text = None,
    load: Text = None,
    notes: Text = None,
    period: Period = None,
    variable: Variable = None,
    channel: Channel = None,
    model: Path | None = None,
    overwrite: Overwrite = False,
) -> int:
    """Find defects, give each part a verdict, and write a report with a table as CSV and JSON.

    The exit status is 4 if a part fails the acceptance criteria, and else 3 if a part cannot be
    read or inspected in full.

    Args:
        files: Raw phase maps or results of `measure`: files, stacks, directories or patterns. Each
            map is a part of its own, unless an option says that they are views or a series.
        before: The camera frames or hologram of the unloaded state, in place of FILES.
        after: Those of the loaded state.
        output: The .html page. For several parts it is an index of the directory OUTPUT_reports.
        setup: A set-up file of `measure`.
        pixel_size: On the part, such as 0.2mm. Default: the file's own.
        shear: On the part, such as 5mm along x, or "3, 3 mm". Repeat it for each view of one part.
        mask: An image that is white on the part, or an ImageJ ROI. It may be repeated likewise.
        acceptance_size: The largest acceptable length of an indication, such as 10mm.
        acceptance_area: The largest acceptable area of an indication, such as 80mm2.
        acceptance_spacing: The gap up to which two indications count as one, such as 25mm.
        minimum_coverage: The fraction of the part that must be inspected for it to pass.
        reference_part: A map or result of a sound part of the same design, whose features are
            suppressed. It may be repeated for each view.
        same_part: The files are views of one part, and get one verdict.
        offset: A view's position on the part as x and y, such as "120, 0 mm". Repeat it for each.
        series: The files are one loading or cooling series, compared as for `measure`. Use totals
            for phase maps of the change from the unloaded state.
        frames_per_state: The files are one series of this many phase-stepped frames a state.
        steps: The phase steps of camera frames, as for `measure`.
        serial_number: Repeat it for each part. Default: the name of the file.
        part: Text for the report.
        operator: Text for the report.
        load: Text for the report.
        notes: Text for the report.
        model: A network from `unspeckle train`, in place of the shipped one.
    """
    if not (bool(before) == bool(after) != bool(files)):
        raise InputError("name either FILES, or the two states with --before and --after")
    with preload_network("default", model, None):
        from unspeckle.visualization.report.batch import inspect_batch
    with show_progress() as report:
        result = inspect_batch(
            before or files,
            output,
            after=after,
            setup=setup,
            pixel_size=pixel_size,
            shears=shear,
            masks=mask,
            acceptance_size=acceptance_size,
            acceptance_area=acceptance_area,
            acceptance_spacing=acceptance_spacing,
            minimum_coverage=minimum_coverage,
            reference_parts=reference_part,
            same_part=same_part,
            offsets=offset,
            series=series,
            frames_per_state=frames_per_state,
            steps=steps,
            serial_numbers=serial_number,
            part=part or "",
            operator=operator or "",
            load=load or "",
            notes=notes or "",
            period=period,
            variable=variable,
            channel=channel,
            model=model,
            overwrite=overwrite,
            report=report,
        )
    for summary in result.parts:
        if summary.report is None:
            print_diagnostic("warning", f"{summary.name}: {summary.summary}")
        else:
            print_line(f"{summary.name}: {summary.summary}")
    print_line(f"wrote {output}")
    return result.exit_status
