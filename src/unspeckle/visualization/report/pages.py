"""The HTML pages: self-contained, without scripts, and printable."""

import os
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined

from unspeckle.inspection.detection import ExclusionReason
from unspeckle.inspection.indications import Indication
from unspeckle.inspection.maps import OUTSIDE_PART
from unspeckle.inspection.verdict import Inspection, OperatorChange, ReviewAction, Verdict
from unspeckle.io.output import check_outputs, lock_output, write_atomically
from unspeckle.io.writing import check_format
from unspeckle.visualization.report import figures
from unspeckle.visualization.report.records import (
    PartLabel,
    Record,
    build_record,
    collect_settings,
    write_tables,
)

type Row = dict[str, object]

REPORT_SUFFIXES = (".html", ".csv", ".json")
MAX_DETAIL_COUNT = 12  # the indications that get a figure of their own
_TEMPLATES = Environment(
    loader=PackageLoader("unspeckle.visualization"), autoescape=True, undefined=StrictUndefined
)
_EXCLUSION_TEXTS = {
    ExclusionReason.NO_DATA: "No signal: missing, unlit or saturated pixels",
    ExclusionReason.NO_FRINGES: "No fringes: the speckle is decorrelated, or it is not the part",
    ExclusionReason.REGION_TOO_SMALL: "Fringes in a region too small to show a defect",
    ExclusionReason.NO_REFERENCE: "A feature of the design that the reference part does not cover",
}
_ACTION_TEXTS = {
    ReviewAction.ACCEPTED: "accepted as a defect",
    ReviewAction.REJECTED: "rejected as a false call",
    ReviewAction.REDRAWN: "redrawn",
    ReviewAction.ADDED: "added",
}


def write_report(
    path: str | os.PathLike[str],
    inspection: Inspection,
    *,
    serial_number: str = "",
    file: str = "",
    part: str = "",
    operator: str = "",
    load: str = "",
    notes: str = "",
    overwrite: bool = False,
) -> None:
    """Write the report of one part as an HTML page, with a CSV and a JSON file beside it.

    Args:
        path: The .html file.
        inspection: A result of `inspect_part`, `inspect_views` or `inspect_series`.
        serial_number: Of the part.
        file: The name of the input.
        part: Text for the report.
        operator: Text for the report.
        load: Text for the report.
        notes: Text for the report.
        overwrite: Replace existing files.
    """
    path = Path(path)
    check_format(path, (".html",))
    label = PartLabel(serial_number, file, part, operator, load, notes)
    with lock_output(path):
        check_outputs(list_report_files(path), overwrite=overwrite)
        write_part_files(path, inspection, label, overwrite=overwrite)


def list_report_files(page_path: Path) -> list[Path]:
    """Return `page_path` and the paths of its tables."""
    return [page_path, *(page_path.with_suffix(suffix) for suffix in REPORT_SUFFIXES[1:])]


def write_part_files(
    path: Path, inspection: Inspection, label: PartLabel, *, overwrite: bool
) -> Record:
    """Do the work of `write_report`, which documents the arguments, and return the JSON record."""
    page = _render_part(inspection, label)
    record = build_record(inspection, label)
    write_tables(path, record, overwrite=overwrite)
    _write_page(path, page, overwrite=overwrite)
    return record


def write_index(path: Path, records: list[Record], label: PartLabel, *, overwrite: bool) -> None:
    """Write the page and the tables of a batch.

    Args:
        path: The .html file.
        records: One for each part, whose key `report` is its page's relative URL or None.
        label: The text that all the parts share.
        overwrite: Replace existing files.
    """
    counts = {verdict: sum(each["verdict"] == verdict for each in records) for verdict in Verdict}
    page = _TEMPLATES.get_template("index.html").render(
        records=sorted(records, key=_rank_severity, reverse=True),
        counts=counts,
        fields=_list_label_fields(label),
    )
    write_tables(path, records, overwrite=overwrite)
    _write_page(path, page, overwrite=overwrite)


def _rank_severity(record: Record) -> tuple[int, float]:
    severity = [Verdict.PASS, Verdict.INCONCLUSIVE, Verdict.FAIL].index(record["verdict"])
    sizes = (each["size_mm"] or each["size"] for each in record["indications"])
    return severity, max(sizes, default=0)


def _write_page(path: Path, page: str, *, overwrite: bool) -> None:
    with write_atomically(path, overwrite=overwrite) as partial_path:
        partial_path.write_text(page, "utf-8", "backslashreplace")


def _render_part(inspection: Inspection, label: PartLabel) -> str:
    pixel_size = inspection.pixel_size
    unreviewed = replace(inspection.unreviewed or inspection, criteria=inspection.criteria)
    details = [
        {
            "number": index + 1,
            "source": finding.source,
            "image": figures.encode_figure(figures.plot_finding(finding, pixel_size)),
        }
        for index, finding in enumerate(inspection.findings[:MAX_DETAIL_COUNT])
    ]
    views = [
        {
            "title": title,
            "overview": figures.encode_figure(figures.plot_overview(inspection, maps)),
            "steps": figures.encode_figure(figures.plot_processing_steps(maps, pixel_size)),
        }
        for title, maps in inspection.maps.items()
    ]
    return _TEMPLATES.get_template("report.html").render(
        name=label.file or label.serial_number or "a part",
        inspection=inspection,
        fields=_list_label_fields(label) | {"Acceptance criteria": _format_criteria(inspection)},
        indications=[_format_finding(inspection, i) for i in range(len(inspection.findings))],
        changes=[_format_change(change) for change in inspection.changes],
        automatic_summary=unreviewed.format_summary(),
        exclusions=list(_format_exclusions(inspection)),
        detection_limits=_format_detection_limits(inspection),
        views=views,
        details=details,
        uninspected_colour=figures.UNINSPECTED_COLOUR,
        settings={name: _format_value(each) for name, each in collect_settings(inspection).items()},
    )


def _list_label_fields(label: PartLabel) -> dict[str, str]:
    fields = {
        "Serial number": label.serial_number,
        "Part": label.part,
        "Date": label.date,
        "Operator": label.operator,
        "Load": label.load,
        "Notes": label.notes,
    }
    return {name: text for name, text in fields.items() if text}


def _format_criteria(inspection: Inspection) -> str:
    criteria = inspection.criteria
    clauses = []
    if criteria.size is not None:
        clauses.append(f"length up to {1e3 * criteria.size:g} mm")
    if criteria.area is not None:
        clauses.append(f"area up to {1e6 * criteria.area:g} mm²")
    if criteria.spacing is not None:
        clauses.append(f"indications within {1e3 * criteria.spacing:g} mm count as one")
    clauses = clauses or ["no indication of any size"]
    return "; ".join([*clauses, f"coverage of at least {100 * inspection.minimum_coverage:g}%"])


def _format_finding(inspection: Inspection, index: int) -> Row:
    finding = inspection.findings[index]
    indication = finding.indication
    row: Row = {"No.": index + 1, "Kind": indication.kind}
    if indication.size_mm is None:
        unit = "px"
        position = f"{indication.column:.0f}, {indication.row:.0f}"
        sizes = (indication.size, indication.size_sigma, indication.width, indication.area)
    else:
        unit = "mm"
        position = f"{indication.x_mm:.1f}, {indication.y_mm:.1f}"
        sizes = (
            indication.size_mm,
            indication.size_sigma_mm or 0,
            indication.width_mm or 0,
            indication.area_mm2 or 0,
        )
    length, sigma, width, area = sizes
    row |= {
        f"x, y ({unit})": position,
        f"Length ({unit})": "≥ " * indication.is_truncated
        + f"{length:.1f}"
        + f" ± {2 * sigma:.1f}" * (sigma > 0),
        f"Width ({unit})": f"{width:.1f}",
        f"Area ({unit}²)": f"{area:.0f}",
        "Axis": f"{round(np.degrees(indication.orientation))}°",
        "Peak (rad)": f"{indication.peak_phase:.2f}" if indication.peak_phase else "unknown",
        "Significance": f"{indication.significance:.1f}" if finding.detected else "",
    }
    if any(each.track for each in inspection.findings):
        row["Frames"] = f"in {len(finding.track)}, clearest {finding.frame_index}" * bool(
            finding.track
        )
    decision = []
    if assessment := inspection.assessments.get(index):
        decision = ["Rejectable" if assessment.is_rejectable else "Acceptable"]
        if others := [str(member + 1) for member in assessment.group if member != index]:
            decision[0] += f" together with {', '.join(others)}"
        if inspection.criteria.has_limits:
            decision[0] += f": {assessment.reason}"
    if finding.review:
        decision.append(f"{_ACTION_TEXTS[finding.review].capitalize()} by the operator")
    return row | {"Decision": ". ".join(decision)}


def _format_length(indication: Indication | None) -> str:
    if indication is None:
        return ""
    if indication.size_mm is None:
        return f"{indication.size:.0f} px"
    return f"{indication.size_mm:.1f} mm"


def _format_change(change: OperatorChange) -> Row:
    return {
        "Time": change.time.isoformat(timespec="seconds"),
        "No.": change.finding_index + 1,
        "Action": _ACTION_TEXTS[change.action],
        "Length before": _format_length(change.before),
        "Length after": _format_length(change.after),
        "Comment": change.comment,
    }


def _format_exclusions(inspection: Inspection) -> Iterable[Row]:
    for title, maps in inspection.maps.items():
        outside_count = int(np.count_nonzero(maps.status == OUTSIDE_PART))
        part_count = max(maps.status.size - outside_count, 1)
        areas = [
            (_EXCLUSION_TEXTS[reason], count, f"{count / part_count:.2%} of the part")
            for reason, count in maps.count_exclusions().items()
        ]
        if outside_count:
            fraction = f"{outside_count / maps.status.size:.2%} of the map"
            areas.append(("Not taken as the part: masked or without data", outside_count, fraction))
        for text, count, fraction in areas:
            area = f"{count:,} px"
            if inspection.pixel_size is not None:
                area = f"{count * 1e6 * np.prod(inspection.pixel_size):,.0f} mm²"
            view: Row = {"Map": title} if title else {}
            yield view | {"Reason": text, "Area": area, "Fraction": fraction}


def _format_detection_limits(inspection: Inspection) -> list[Row]:
    row: Row = {}
    for diameter, peak in sorted(inspection.detection_limits.items()):
        size = f"{diameter:.0f} px"
        if inspection.pixel_size is not None:
            size = f"{1e3 * diameter * max(inspection.pixel_size):.1f} mm"
        if peak < 2 * np.pi:
            row[size] = f"{peak:.2g}"
    return [{"Diameter": "Peak (rad)"} | row] if row else []


def _format_value(value: object) -> str:
    if isinstance(value, list | tuple | np.ndarray):
        return ", ".join(map(_format_value, value))
    return f"{value:.6g}" if isinstance(value, float) else str(value)
