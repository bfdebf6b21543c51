"""The validated keywords of an inspection."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypedDict

from numpy.typing import ArrayLike

from unspeckle.core.exceptions import InputError
from unspeckle.core.units import Dimension, parse_positive_quantity
from unspeckle.core.validation import check_number
from unspeckle.inspection.acceptance import AcceptanceCriteria
from unspeckle.inspection.detection import DEFAULT_MINIMUM_COVERAGE
from unspeckle.workflows.settings import Settings, Setup, load_settings

if TYPE_CHECKING:
    from xarray import Dataset

type FilePath = str | os.PathLike[str]
type Files = FilePath | Sequence[FilePath]
type PartData = ArrayLike | Dataset | Files
type MaskSource = ArrayLike | FilePath | None

# The keys of a set-up that still apply once the recordings have become a phase map.
MAP_SETTING_NAMES = frozenset({"wavelength", "pixel_size", "shear", "method", "model", "device"})


class ReadingOptions(TypedDict):
    """How files are read; see `read_phase` and `read_frames`."""

    period: float | None
    variable: str | None


@dataclass(frozen=True)
class InspectionOptions:
    """The keywords of `inspect_part`, which documents them.

    Attributes:
        settings: For recordings.
        map_settings: For a phase map or a result: without the set-up's acquisition settings.
        input_paths: The files that the options name, which an output must not replace.
    """

    settings: Settings
    map_settings: Settings
    criteria: AcceptanceCriteria
    minimum_coverage: float
    mask: ArrayLike | Path | None
    reference_part: PartData | None
    reading: ReadingOptions
    channel: str | None
    input_paths: tuple[Path, ...]

    @property
    def mask_path(self) -> Path | None:
        """The file of `mask`, which may lie among the data files."""
        return self.mask if isinstance(self.mask, Path) else None


def load_options(
    *,
    setup: Setup = None,
    mask: MaskSource = None,
    reference_part: PartData | None = None,
    acceptance_size: float | str | None = None,
    acceptance_area: float | str | None = None,
    acceptance_spacing: float | str | None = None,
    minimum_coverage: float = DEFAULT_MINIMUM_COVERAGE,
    period: float | None = None,
    variable: str | None = None,
    channel: str | None = None,
    **overrides: Any,
) -> InspectionOptions:
    """Validate the keywords of `inspect_part`. A setting that is None counts as not given."""
    overrides = {name: value for name, value in overrides.items() if value is not None}
    settings = load_settings(setup, **overrides)
    shared = settings.model_dump(include=set(MAP_SETTING_NAMES))
    if settings.distance is not None:
        shared["pixel_size"] = None  # it is the sensor's, and a map has that of the object
    if settings.input == "phase":
        shared["input"] = "phase"
    # The chain refuses these for a phase map, unless they are only part of the set-up.
    names = MAP_SETTING_NAMES | {"input", "steps", "sideband", "sideband_radius"}
    map_overrides = {name: overrides[name] for name in names & overrides.keys()}
    check_number("minimum_coverage", minimum_coverage, 0, 1)
    criteria = AcceptanceCriteria(
        size=_parse_limit(acceptance_size, "length", "acceptance_size"),
        area=_parse_limit(acceptance_area, "area", "acceptance_area"),
        spacing=_parse_limit(acceptance_spacing, "length", "acceptance_spacing"),
    )
    sources = (setup, mask, reference_part, settings.model)
    return InspectionOptions(
        settings=settings,
        map_settings=load_settings(None, **shared | map_overrides),
        criteria=criteria,
        minimum_coverage=minimum_coverage,
        mask=Path(mask) if isinstance(mask, str | os.PathLike) else mask,
        reference_part=reference_part,
        reading={"period": period, "variable": variable},
        channel=channel,
        input_paths=tuple(Path(each) for each in sources if isinstance(each, str | os.PathLike)),
    )


def _parse_limit(value: float | str | None, dimension: Dimension, name: str) -> float | None:
    if value is None:
        return None
    if isinstance(value, str) and not any(map(str.isalpha, value)):
        raise InputError(f"{name} must be a {dimension} with its unit, such as mm; got {value!r}")
    return parse_positive_quantity(value, dimension, name)
