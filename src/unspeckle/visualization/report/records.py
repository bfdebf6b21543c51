"""Inspections as JSON records and CSV rows."""

import json
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass, field, fields
from datetime import datetime
from pathlib import Path
from typing import Any

from unspeckle.inspection.indications import Indication
from unspeckle.inspection.verdict import Inspection, Verdict
from unspeckle.io.output import write_atomically
from unspeckle.io.tables import write_csv

type Record = dict[str, Any]

_PART_COLUMNS = (
    *("serial_number", "date", "verdict", "file", "part", "operator", "load", "notes"),
    *("coverage", "summary"),
)
_INDICATION_COLUMNS = (
    *("number", "is_rejectable", "assessment", "source", "review"),
    *(each.name for each in fields(Indication) if each.name != "outline"),
)


def _format_current_time() -> str:
    return datetime.now().astimezone().isoformat(timespec="seconds")


@dataclass(frozen=True)
class PartLabel:
    """The text that identifies a part and its test. `date` is ISO 8601 with the time zone."""

    serial_number: str = ""
    file: str = ""
    part: str = ""
    operator: str = ""
    load: str = ""
    notes: str = ""
    date: str = field(default_factory=_format_current_time)


def build_record(inspection: Inspection, label: PartLabel) -> Record:
    """Return everything that the report of `inspection` states, less the maps, as JSON types."""
    findings = [_build_finding(inspection, index) for index in range(len(inspection.findings))]
    return asdict(label) | {
        "verdict": inspection.verdict,
        "summary": inspection.format_summary(),
        "coverage": inspection.coverage,
        "inconclusive_reasons": inspection.reasons,
        "uninspected_pixels": {
            title or "map": maps.count_exclusions() for title, maps in inspection.maps.items()
        },
        "indications": [findings[index] for index in inspection.assessments],
        "false_calls": [
            finding for index, finding in enumerate(findings) if index not in inspection.assessments
        ],
        "operator_changes": [
            {
                "number": change.finding_index + 1,
                "action": change.action,
                "time": change.time.isoformat(timespec="seconds"),
                "comment": change.comment,
                "before": change.before and asdict(change.before),
                "after": asdict(change.after),
            }
            for change in inspection.changes
        ],
        "detection_limits": dict(inspection.detection_limits),
        "remarks": list(inspection.notes),
        "settings": collect_settings(inspection),
    }


def build_error_record(message: str, label: PartLabel) -> Record:
    """Return the record of the part `label`, whose input caused the error `message`."""
    return asdict(label) | {
        "verdict": Verdict.INCONCLUSIVE,
        "summary": f"Inconclusive: not inspectable: {message}",
        "coverage": 0.0,
        "inconclusive_reasons": {"error": message},
        "indications": [],
    }


def collect_settings(inspection: Inspection) -> Record:
    """Return the optics, criteria and provenance of `inspection` that are set, in SI units."""
    attributes = dict(inspection.attributes)
    settings = json.loads(str(attributes.pop("settings", "{}")))
    settings |= {
        "pixel_size": inspection.pixel_size,
        "shear": inspection.shear,
        **{f"acceptance_{name}": value for name, value in asdict(inspection.criteria).items()},
        "minimum_coverage": inspection.minimum_coverage,
    }
    attributes.pop("unspeckle_format", None)
    return {name: value for name, value in (settings | attributes).items() if value is not None}


def write_tables(page_path: Path, content: Record | list[Record], *, overwrite: bool) -> None:
    """Write the JSON and CSV files beside a page.

    Args:
        page_path: The HTML file, whose suffix is replaced.
        content: The record of one part, or those of a batch.
        overwrite: Replace existing files.
    """
    with write_atomically(page_path.with_suffix(".json"), overwrite=overwrite) as partial_path:
        partial_path.write_text(json.dumps(content, indent=1, default=_convert_to_json), "utf-8")
    records = content if isinstance(content, list) else [content]
    header = (*_PART_COLUMNS, *_INDICATION_COLUMNS)
    write_csv(page_path.with_suffix(".csv"), header, _iterate_rows(records), overwrite=overwrite)


def _build_finding(inspection: Inspection, index: int) -> Record:
    finding = inspection.findings[index]
    assessment = inspection.assessments.get(index)
    return {
        "number": index + 1,
        "is_rejectable": assessment is not None and assessment.is_rejectable,
        "assessment": assessment.reason if assessment else "false call",
        "group": [member + 1 for member in assessment.group] if assessment else [],
        "source": finding.source,
        "review": finding.review,
        **asdict(finding.indication),
        "track": [
            {
                "frame": frame_index,
                "size": indication.size,
                "size_mm": indication.size_mm,
                "peak_phase": indication.peak_phase,
                "significance": indication.significance,
            }
            for frame_index, indication in finding.track
        ],
    }


def _iterate_rows(records: Iterable[Record]) -> Iterator[Mapping[str, object]]:
    """Yield a row for each indication and false call, and one for a part that has neither."""
    for record in records:
        for finding in [*record["indications"], *record.get("false_calls", ())] or [{}]:
            yield {name: record[name] for name in _PART_COLUMNS} | {
                name: finding.get(name) for name in _INDICATION_COLUMNS
            }


def _convert_to_json(value: object) -> object:
    return value.tolist() if hasattr(value, "tolist") else str(value)
