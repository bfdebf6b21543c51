"""Whatever was given for one view of a part, as the complex field of each direction."""

import json
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, TypeIs, cast

import numpy as np
from numpy.typing import ArrayLike
from scipy import ndimage

from unspeckle.core.arrays import BoolArray, ComplexArray
from unspeckle.core.dimensions import order_dimensions
from unspeckle.core.exceptions import InputError
from unspeckle.core.optics import PixelSize
from unspeckle.core.phase import TWO_PI, to_phasor, wrap_phase
from unspeckle.core.stated_units import check_variable_is_phase, get_unit_period
from unspeckle.io.formats import open_stack, split_variable
from unspeckle.io.frames import list_sequence_files
from unspeckle.io.labelled import read_array_metadata
from unspeckle.io.reading import Reading, read_map
from unspeckle.io.results import is_result_file, load_result
from unspeckle.io.variables import VARIABLES, get_variable_attributes
from unspeckle.workflows.chain import MeasuredField, acquire_field
from unspeckle.workflows.inspection.options import Files, InspectionOptions, PartData
from unspeckle.workflows.recordings import (
    Recordings,
    convert_labelled_states,
    read_recordings,
    split_directions,
)
from unspeckle.workflows.settings import Settings, load_settings

if TYPE_CHECKING:
    from xarray import DataArray, Dataset

# These are NaN where the fringes were lost, which an inspection would take for masked pixels.
_DENOISED_VARIABLES = ("phase", "unwrapped")


@dataclass(frozen=True)
class PartField:
    """The input of the detector: one view of a part in one direction.

    Attributes:
        field: The phase change, [rows, columns]; 0 is no data.
        mask: [rows, columns], True on the part. None takes the pixels with data.
        pixel_size: A pixel's height and width on the part, in metres.
        shear: As (x, y) in metres on the part.
        settings: The caller's, completed by what the input states.
        attributes: What was inferred from the input.
    """

    field: ComplexArray
    mask: BoolArray | None
    pixel_size: PixelSize | None
    shear: tuple[float, float] | None
    settings: Settings
    attributes: dict[str, object]


def is_file_source(data: object) -> TypeIs[Files]:
    """Return whether `data` is a path or a list of paths."""
    paths = data if isinstance(data, list | tuple) and data else [data]
    return all(isinstance(path, str | os.PathLike) for path in paths)


def count_maps(path: Path, variable: str | None) -> int:
    """Return the number of maps in the array `variable` of `path`. One measurement counts as 1."""
    with open_stack(path, variable, "raw_phase") as stack:
        count = stack.frame_count
    file = split_variable(path)[0]
    if count > 1 and is_result_file(file) and "time" not in load_result(file).dims:
        return 1
    return count


def load_part_fields(
    data: PartData, after: PartData | None, options: InspectionOptions
) -> list[PartField]:
    """Convert the arguments of `inspect_part`, which documents them, to a field per direction."""
    states = [data] if after is None else [data, after]
    is_pair = isinstance(data, tuple) and len(data) == 2 and _is_state(data[0])
    if after is None and is_pair and options.settings.direction_count == 1:
        states = list(cast(Sequence[PartData], data))
    sources = [state for state in states if is_file_source(state)]
    if len(sources) == len(states):
        return _load_files(sources, options)
    if sources:
        raise InputError("give both states as files, or both as arrays")
    if options.reading["period"] is not None:
        raise InputError("period is for files; give an array as radians")
    arrays = cast(list[ArrayLike], states)
    if len(states) == 1 and hasattr(data, "data_vars"):
        return _convert_result(cast("Dataset", data), options)
    if len(states) == 2 or np.ndim(arrays[0]) != 2:
        return _acquire_fields(convert_labelled_states(arrays, options.settings), options)
    if hasattr(data, "dims"):
        return _convert_labelled_map(cast("DataArray", data), options)
    return _acquire_fields(Recordings(arrays, _complete_settings(options, None), {}), options)


def build_part_field(measured: MeasuredField, settings: Settings, direction: int = 0) -> PartField:
    """Choose the pixels that must be inspected.

    A camera records every pixel, so an unlit or saturated area of its frames counts against the
    coverage unless it is masked. In a phase map, NaN declares that a pixel is not on the part.

    Args:
        measured: The result of `acquire_field`.
        settings: Those that it was computed with.
        direction: The index of its shear in `settings`.
    """
    mask = measured.mask
    if mask is None and measured.attributes.get("input", "phase") != "phase":
        mask = np.ones(measured.field.shape, bool)
    shear = None
    if shears := settings.shear_vectors:
        shear = (float(shears[direction][0]), float(shears[direction][1]))
    return PartField(
        measured.field, mask, measured.pixel_size, shear, settings, measured.attributes
    )


def convert_reading(reading: Reading, options: InspectionOptions) -> list[PartField]:
    """Convert a phase map from a file.

    Args:
        reading: The map. Its stored pixel size applies unless `options` have one.
        options: The inspection's.
    """
    settings = load_settings(
        _complete_settings(options, reading.metadata.pixel_size), input="phase"
    )
    _check_is_phase_variable(reading.metadata.variable)
    attributes: dict[str, object] = {"period": reading.period} if reading.period else {}
    parts = _acquire_fields(Recordings([reading.data], settings, attributes), options)
    if reading.metadata.variable == "unwrapped":
        _check_has_no_holes("unwrapped", parts)
    return parts


def _is_state(data: object) -> bool:
    return is_file_source(data) or getattr(data, "ndim", 0) >= 2


def _acquire_fields(recordings: Recordings, options: InspectionOptions) -> list[PartField]:
    settings = recordings.settings
    states = (split_directions(state, settings.direction_count) for state in recordings.states)
    parts = []
    for direction, pair in enumerate(zip(*states, strict=True)):
        measured = acquire_field(pair, options.mask, settings)
        measured = replace(measured, attributes=measured.attributes | recordings.attributes)
        parts.append(build_part_field(measured, settings, direction))
    return parts


def _load_files(sources: list[Files], options: InspectionOptions) -> list[PartField]:
    state_files = [list_sequence_files(source, options.mask_path) for source in sources]
    if len(state_files) == len(state_files[0]) == 1:
        path = state_files[0][0]
        file, variable = split_variable(path)
        if is_result_file(file):
            return _convert_result(load_result(file), options, variable)
        if count_maps(path, options.reading["variable"]) == 1:
            reading = read_map(path, mask=options.mask, role="raw_phase", **options.reading)
            return convert_reading(reading, options)
    recordings = read_recordings(
        state_files,
        options.settings,
        mask=options.mask_path,
        channel=options.channel,
        **options.reading,
    )
    return _acquire_fields(recordings, options)


def _complete_settings(
    options: InspectionOptions, pixel_size: PixelSize | None, shear: object = None
) -> Settings:
    """Return the settings for a map, with its stored optics where `options` have none."""
    settings = options.map_settings
    settings = load_settings(
        settings,
        pixel_size=pixel_size if settings.pixel_size is None else settings.pixel_size,
        shear=shear if settings.shear is None else settings.shear,
    )
    if settings.pixel_size is None and options.settings.distance is not None:
        raise InputError(
            "with a distance, the set-up's pixel_size is the sensor's; pass --pixel-size"
        )
    return settings


def _convert_result(
    result: Dataset, options: InspectionOptions, variable: str | None = None
) -> list[PartField]:
    """Take a result's raw phase and amplitude, its pixel size and its shear."""
    name = variable or options.reading["variable"]
    name = name or next((each for each in ("raw_phase", "phase") if each in result), "raw_phase")
    if name not in result:
        names = ", ".join(
            f"{each} ({values.attrs.get('units', 'no unit')})" for each, values in result.items()
        )
        raise InputError(
            f"the result has no {name}, only {names}; inspect the recordings that it was "
            "measured from"
        )
    if "time" in result.dims:
        raise InputError(f"the result is a series; inspect its {name} with inspect_series")
    shear = json.loads(result.attrs.get("settings", "{}")).get("shear")
    if name != "raw_phase" or "amplitude" not in result:
        return _convert_labelled_map(result[name], options, shear)
    raw_phase = result[name].to_numpy()
    amplitude = result["amplitude"].to_numpy()
    has_data = np.isfinite(raw_phase)
    field = np.where(has_data, amplitude * to_phasor(np.nan_to_num(raw_phase)), 0)
    pixel_size = read_array_metadata(result[name]).pixel_size
    parts = _convert_maps(field, _complete_settings(options, pixel_size, shear), options)
    if options.mask is not None or result.attrs.get("input", "phase") == "phase":
        return parts
    # Masked pixels keep their amplitude. Those without any were unlit or saturated.
    masks = (has_data | (amplitude == 0)).reshape(-1, *field.shape[-2:])
    return [replace(part, mask=mask) for part, mask in zip(parts, masks, strict=True)]


def _convert_labelled_map(
    array: DataArray, options: InspectionOptions, shear: object = None
) -> list[PartField]:
    """Convert a map by its unit. Slope and displacement are refused."""
    name = str(array.name or "data")
    units = array.attrs.get("units")
    if name in VARIABLES and units in ("m", "m/m"):
        raise InputError(
            f"{name} is in {units}, but an inspection needs the raw phase in rad; inspect the "
            "whole result, without a variable"
        )
    _check_is_phase_variable(name)
    period = get_unit_period(units, name)
    check_variable_is_phase(name, "data")
    values = order_dimensions(array).to_numpy()
    if period is not None and values.dtype.kind != "c":
        values = wrap_phase(values.astype(np.float64) * (TWO_PI / period)).astype(np.float32)
    settings = _complete_settings(options, read_array_metadata(array).pixel_size, shear)
    parts = _convert_maps(values, settings, options)
    long_name = str(array.attrs.get("long_name"))
    if name in _DENOISED_VARIABLES and get_variable_attributes(name)["long_name"] in long_name:
        _check_has_no_holes(name, parts)
    return parts


def _convert_maps(
    values: ArrayLike, settings: Settings, options: InspectionOptions
) -> list[PartField]:
    """Convert radians or a field: [rows, columns], or a result's [directions, rows, columns]."""
    settings = load_settings(settings, input="phase")
    maps = np.reshape(values, (-1, *np.shape(values)[-2:]))
    if (shear_count := len(settings.shear_vectors)) not in (0, len(maps)):
        raise InputError(f"give one shear for each of {len(maps)} directions, got {shear_count}")
    return [
        build_part_field(acquire_field([each], options.mask, settings), settings, direction)
        for direction, each in enumerate(maps)
    ]


def _check_is_phase_variable(name: str | None) -> None:
    """Refuse a result's other maps: `sigma` is in radians too, and shows no defect."""
    is_known = (name or "").removesuffix("_sigma") in VARIABLES
    if is_known and name not in ("raw_phase", *_DENOISED_VARIABLES):
        raise InputError(
            f"{name} is not a phase, but an inspection needs the raw phase in rad; inspect the "
            "whole result, without a variable"
        )


def _check_has_no_holes(name: str, parts: list[PartField]) -> None:
    for part in parts:
        valid = part.field != 0
        holes = ndimage.binary_fill_holes(valid) & ~valid
        if (holes if part.mask is None else holes & part.mask).any():
            raise InputError(
                f"{name} is de-noised, and has no data where the fringes were lost, as they are "
                "over a steep defect; inspect the whole result, without a variable"
            )
