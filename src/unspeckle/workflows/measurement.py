"""One measurement: from the recorded states to a result that describes itself."""

import os
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import xarray
from numpy.typing import ArrayLike

from unspeckle.core.exceptions import InputError
from unspeckle.core.phase import compute_angle
from unspeckle.io.frames import FrameSource
from unspeckle.io.variables import RELATIVE_PREFIX, SIGMA_SUFFIX, VARIABLES, build_coordinates
from unspeckle.unwrapping.solving import SeparateRegionsWarning, label_regions
from unspeckle.workflows import chain
from unspeckle.workflows.quantities import list_relative_variables
from unspeckle.workflows.recordings import (
    Recordings,
    convert_labelled_states,
    read_recordings,
    split_directions,
)
from unspeckle.workflows.settings import SERIES_KEYS, Settings, Setup, load_settings

type Maps = dict[str, chain.ResultArray]
type Attributes = dict[str, object]

_RELATIVE_COMMENT = "relative: without a reference, the offset is unknown"


def measure(
    before: ArrayLike,
    after: ArrayLike | None = None,
    *,
    setup: Setup = None,
    mask: ArrayLike | Path | None = None,
    **settings: object,
) -> xarray.Dataset:
    """Measure the deformation between two states, with its uncertainty.

    Args:
        before: The first state: phase-stepped frames of shape [frames, rows, columns], or an
            off-axis hologram, a complex field or wrapped radians of shape [rows, columns]. Alone,
            it is the change itself: stepped correlation fringes, a field or a phase map. With
            several sensitivity or shear directions, it is a list of one recording for each.
            The dimension names, unit and pixel size of an xarray DataArray are applied.
        after: The second state, in the same form.
        setup: The path of a TOML file of settings, or a `Settings`.
        mask: True where the object is, on the result's grid, or the `Path` of a mask file.
            Pure noise needs none.
        **settings: Any of those of `Settings`; they replace the set-up's.

    Returns:
        The maps that docs/measuring.md lists, in SI units. Those in metres need the wavelength.
        Without a reference they are relative, and the attribute `offset` says so.

    Warns:
        SeparateRegionsWarning: If the valid pixels form separate regions.
    """
    states = [before] if after is None else [before, after]
    recordings = convert_labelled_states(states, _load_settings(setup, settings))
    return _measure_recordings(recordings, mask)


def measure_files(
    before: FrameSource,
    after: FrameSource | None = None,
    *,
    setup: Setup = None,
    mask: str | os.PathLike[str] | None = None,
    period: float | None = None,
    variable: str | None = None,
    channel: str | None = None,
    **settings: object,
) -> xarray.Dataset:
    """Read the states from files and `measure` them, as the command does.

    Args:
        before: The first state, or alone the change itself: a file, a directory, a pattern or a
            list of those. With several directions, it holds the frames of each in turn.
        after: The second state, in the same form.
        setup: As for `measure`. The pixel size defaults to the one that the files state.
        mask: The path of a mask file.
        period: As for `read_phase`. It declares the files to be phase maps.
        variable: As for `read_frames`.
        channel: As for `read_frames`.
        **settings: As for `measure`.

    Returns:
        As for `measure`.
    """
    mask_path = None if mask is None else Path(mask)
    recordings = read_recordings(
        [before] if after is None else [before, after],
        _load_settings(setup, settings),
        mask=mask_path,
        period=period,
        variable=variable,
        channel=channel,
    )
    return _measure_recordings(recordings, mask_path)


def _load_settings(setup: Setup, overrides: Mapping[str, object]) -> Settings:
    settings = load_settings(setup, **overrides)
    for key in filter(settings.is_set, SERIES_KEYS):
        raise InputError(f"{key} is for a series: use measure_series, or an output ending in .zarr")
    chain.check_settings(settings)
    return settings


def _measure_recordings(recordings: Recordings, mask: ArrayLike | Path | None) -> xarray.Dataset:
    settings = recordings.settings
    if settings.input == "time-average":
        content = chain.process_time_average(recordings.states, mask, settings)
    else:
        content = _process_directions(recordings.states, mask, settings)
    maps = content.maps
    attributes = chain.build_provenance(settings) | content.attributes | recordings.attributes
    coordinates = build_coordinates(maps["valid"].shape, content.pixel_size)
    result = xarray.Dataset(_build_variables(maps, settings), coordinates, attributes)
    _mark_relative_variables(result, settings)
    if "region" in maps and (region_count := int(maps["region"].max())) > 1:
        warnings.warn(
            f"the valid pixels form {region_count} separate regions; each is unwrapped on its "
            "own, and their offsets from each other are unknown multiples of 2π",
            SeparateRegionsWarning,
            stacklevel=3,
        )
    return result


def _process_directions(
    states: Sequence[ArrayLike], mask: ArrayLike | Path | None, settings: Settings
) -> chain.ResultMaps:
    split_states = (split_directions(state, settings.direction_count) for state in states)
    fields = [chain.acquire_field(pair, mask, settings) for pair in zip(*split_states, strict=True)]
    if len(grids := {(x.field.shape, x.pixel_size) for x in fields}) > 1:
        raise InputError(f"the directions must share one (shape, pixel size), got {grids}")
    phases = []
    direction_maps: list[Maps] = []
    direction_attributes = []
    for measured in fields:
        raw_phase = compute_angle(measured.field)
        phase_estimate, phase = chain.process_field(
            measured.field, measured.mask, settings, measured.step_variance, raw_phase
        )
        chain.check_has_fringes(phase_estimate)
        raw_phase[np.isnan(phase_estimate.coherence)] = np.nan
        amplitude = abs(measured.field).astype(np.float32, copy=False)
        phases.append(phase)
        direction_maps.append(
            {"raw_phase": raw_phase, "amplitude": amplitude, **phase_estimate._asdict()}
        )
        direction_attributes.append(
            measured.attributes | {"correlation_length": phase.correlation_length}
        )
    valid = np.logical_and.reduce([maps["valid"] for maps in direction_maps])
    if not valid.any():
        raise InputError("no pixel is valid in all directions; check that they show one view")
    maps: Maps = {**chain.compute_result_maps(phases, settings, fields[0].pixel_size)}
    if settings.aberration:
        coefficients = np.atleast_2d(maps.pop("aberration_coefficients")).tolist()
        for attributes, values in zip(direction_attributes, coefficients, strict=True):
            attributes["aberration_coefficients"] = values
    for name, values in direction_maps[0].items():
        maps[name] = np.stack([x[name] for x in direction_maps]) if len(fields) > 1 else values
    maps["valid"] = valid
    maps["region"] = label_regions(phases[0].values, mask=valid)
    return chain.ResultMaps(maps, fields[0].pixel_size, _merge_attributes(direction_attributes))


def _merge_attributes(direction_attributes: Sequence[Attributes]) -> Attributes:
    """The first direction's attributes, and under a prefix each of the others' that differs."""
    merged = dict(direction_attributes[0])
    for index, attributes in enumerate(direction_attributes[1:], 1):
        for name, value in attributes.items():
            if not np.array_equal(np.asarray(value), np.asarray(merged.get(name))):
                merged[f"direction_{index}_{name}"] = value
    return merged


def _build_variables(
    maps: Mapping[str, chain.ResultArray], settings: Settings
) -> dict[str, object]:
    names = (quantity + suffix for quantity in VARIABLES for suffix in ("", SIGMA_SUFFIX))
    return {
        name: xarray.Variable(
            ("direction", "y", "x")[-maps[name].ndim :],
            maps[name],
            chain.build_variable_attributes(name, settings),
        )
        for name in names
        if name in maps
    }


def _mark_relative_variables(result: xarray.Dataset, settings: Settings) -> None:
    for name in list_relative_variables(settings):
        if name in result:
            attributes = result.variables[name].attrs
            attributes["long_name"] = RELATIVE_PREFIX + attributes["long_name"]
            result.attrs["offset"] = _RELATIVE_COMMENT
