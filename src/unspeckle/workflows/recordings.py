"""The recorded states of one measurement, from files or from labelled arrays."""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, cast

import numpy as np
from numpy.typing import ArrayLike

from unspeckle.core.dimensions import order_dimensions
from unspeckle.core.exceptions import InputError
from unspeckle.core.optics import validate_pixel_size
from unspeckle.core.phase import TWO_PI
from unspeckle.core.stated_units import get_unit_period
from unspeckle.io.formats import open_stack
from unspeckle.io.frames import FrameSource, list_sequence_files, read_recording
from unspeckle.io.labelled import read_array_metadata
from unspeckle.io.reading import (
    apply_phase_scale,
    describe_encoding,
    find_phase_scale,
    resolve_mask,
)
from unspeckle.io.stack import Frame, Metadata
from unspeckle.workflows.input_kind import InputDecision, classify_input
from unspeckle.workflows.settings import Settings, load_settings

if TYPE_CHECKING:
    from xarray import DataArray


@dataclass(frozen=True)
class Recordings:
    """The arguments of `measure`, with what their source states about them.

    Attributes:
        states: Each state's frames, hologram, field or wrapped radians.
        settings: The caller's settings, completed by the kind of input and the pixel size.
        attributes: What was inferred in reading, for the result's attributes.
    """

    states: list[ArrayLike]
    settings: Settings
    attributes: dict[str, object]


def read_recordings(
    state_files: Sequence[FrameSource],
    settings: Settings,
    *,
    mask: Path | None = None,
    period: float | None = None,
    variable: str | None = None,
    channel: str | None = None,
) -> Recordings:
    """Read each state, detect the kind of input, and convert phase maps to radians.

    Args:
        state_files: For each state, a file, a directory, a pattern or a list of those.
        settings: The measurement's settings.
        mask: A mask file. The period of a phase map is estimated inside it.
        period: The files' values in one fringe, which also declares the input to be phase.
        variable: The array to take from a file of several.
        channel: "red", "green" or "blue", for colour frames.
    """
    direction_count = settings.direction_count
    paths = [list_sequence_files(files, mask) for files in state_files]
    recordings = [read_recording(files, variable=variable, channel=channel) for files in paths]
    stacks = [recording.frames for recording in recordings]
    if len(stacks) == direction_count == 2 and all(len(stack) == 1 for stack in stacks):
        # Two maps for two shears are the change for each, not two states.
        paths = [paths[0] + paths[1]]
        stacks = [read_recording(paths[0], variable=variable, channel=channel).frames]
    states: list[ArrayLike] = [stack[0] if len(stack) == 1 else stack for stack in stacks]
    metadata = [recording.metadata for recording in recordings]
    attributes: dict[str, object] = {
        name: value
        for item in metadata
        for name in ("lossy_compression", "channel")
        if (value := getattr(item, name))
    }
    if (period or metadata[0].period) and not settings.input:
        decision = InputDecision("phase", "a stated period")
    else:
        first_direction = [split_directions(state, direction_count)[0] for state in states]
        decision = classify_input(first_direction, settings)
    kind = decision.kind
    attributes["input_evidence"] = decision.evidence
    if kind == "phase":
        if any(len(stack) > direction_count for stack in stacks):
            raise InputError("a state is one phase map; for a series, end the output in .zarr")
        states, attributes["period"] = _read_phase_maps(paths, mask, period, variable)
    elif period:
        raise InputError(f"the input is {kind}, to which a period does not apply")
    settings = apply_metadata(load_settings(settings, input=kind), metadata)
    return Recordings(states, settings, attributes)


def convert_labelled_states(states: Sequence[ArrayLike], settings: Settings) -> Recordings:
    """Apply the dimension names, the unit and the coordinates of those `states` that have them.

    Args:
        states: The recordings, of which any may be an xarray DataArray.
        settings: The measurement's settings.
    """
    converted = list(states)
    metadata = []
    attributes: dict[str, object] = {}
    for index, state in enumerate(states):
        if not hasattr(state, "dims"):
            continue
        array = order_dimensions(cast("DataArray", state))
        metadata.append(read_array_metadata(array))
        converted[index] = values = array.to_numpy()
        if period := get_unit_period(metadata[-1].units, f"the array {array.name or index}"):
            attributes["period"] = period
            converted[index] = values if period == TWO_PI else values * (TWO_PI / period)
            if not settings.input:
                settings = load_settings(settings, input="phase")
                attributes["input_evidence"] = "a stated unit"
    return Recordings(converted, apply_metadata(settings, metadata), attributes)


def split_directions(state: ArrayLike, direction_count: int) -> list[ArrayLike]:
    """Return the recording of each direction.

    Args:
        state: One state. For several directions, a sequence of one recording for each, or a stack
            of shape [frames, rows, columns] with equally many consecutive frames for each.
        direction_count: The number of sensitivity or shear directions.
    """
    if direction_count == 1:
        return [state]
    items = list(state if isinstance(state, list | tuple) else np.atleast_1d(np.asanyarray(state)))
    item_count = len(items) if items and np.ndim(items[0]) >= 2 else 1
    if item_count == direction_count:
        return items
    if item_count % direction_count or np.ndim(items[0]) > 2:
        raise InputError(
            f"the set-up has {direction_count} directions, so each state needs as many recordings, "
            f"or equally many frames for each; got {item_count}"
        )
    return list(np.split(np.asanyarray(state), direction_count))


def _read_phase_maps(
    state_paths: Sequence[Sequence[Path]],
    mask: Path | None,
    period: float | None,
    variable: str | None,
) -> tuple[list[ArrayLike], float]:
    """Return each state's radians or field, and the period of the grey levels among them."""
    state_frames = [
        [(str(path), frame) for path in paths for frame in _read_phase_frames(path, variable)]
        for paths in state_paths
    ]
    groups = defaultdict(list)  # the files of one encoding share a scale
    for path, frame in itertools.chain(*state_frames):
        groups[describe_encoding(frame)].append((path, frame))
    valid = resolve_mask(mask, state_frames[0][0][1].values.shape)
    scales = {}
    for encoding, group in groups.items():
        names, frames = zip(*group, strict=True)
        name = " and ".join(dict.fromkeys(names))
        scales[encoding] = find_phase_scale(frames, name, period=period, mask=valid)
    states: list[ArrayLike] = []
    for named_frames in state_frames:
        maps = [
            apply_phase_scale(frame, scales[describe_encoding(frame)], path, valid)
            for path, frame in named_frames
        ]
        states.append(maps[0] if len(maps) == 1 else np.stack(maps))
    return states, next((scale.period for scale in scales.values() if scale.period), TWO_PI)


def _read_phase_frames(path: Path, variable: str | None) -> list[Frame]:
    with open_stack(path, variable) as stack:
        return [stack.read_frame(index) for index in range(stack.frame_count)]


def apply_metadata(settings: Settings, metadata: Sequence[Metadata]) -> Settings:
    """Default the pixel size of `settings` to the one that all `metadata` state, if plausible."""
    pixel_sizes = {item.pixel_size for item in metadata}
    if settings.pixel_size is None and len(pixel_sizes) == 1:
        with suppress(InputError):
            return load_settings(settings, pixel_size=validate_pixel_size(pixel_sizes.pop()))
    return settings
