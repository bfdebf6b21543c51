"""The one decision on what recordings are: frames, correlation fringes, holograms or phase maps.

It uses the recorded values alone, so it is the same for files and for arrays.
"""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from unspeckle.acquisition.demodulation import demodulate_hologram
from unspeckle.acquisition.focus import is_speckle_field
from unspeckle.acquisition.frames import (
    Frames,
    find_saturated_pixels,
    has_speckled_mean,
    validate_frames,
)
from unspeckle.acquisition.sideband import Sideband, estimate_power_spectrum, find_sideband
from unspeckle.core.exceptions import AmbiguousInputError, InputError
from unspeckle.core.jumps import MIN_JUMP_COUNT, LineSample
from unspeckle.core.phase import TWO_PI, spans_one_cycle
from unspeckle.workflows.acquisition_settings import AcquisitionSettings

type InputKind = Literal["frames", "fringes", "holograms", "phase", "time-average"]

_LINE_COUNT = 48
_MIN_CARRIER_SWING_COUNT = 16
_CHOICE = "set input (--input) to holograms or phase"


class InputDecision(NamedTuple):
    """What the recordings are.

    Attributes:
        kind: A value of the setting `input`.
        evidence: The reason, as a phrase for the result's attributes.
        sideband: That of the holograms, if it was part of the evidence.
    """

    kind: InputKind
    evidence: str
    sideband: Sideband | None = None


def detect_input_kind(
    recordings: Sequence[ArrayLike], settings: AcquisitionSettings, *, is_series: bool = False
) -> InputKind:
    """Return the `kind` of `classify_input`, which describes the arguments."""
    return classify_input(recordings, settings, is_series=is_series).kind


def classify_input(
    recordings: Sequence[ArrayLike], settings: AcquisitionSettings, *, is_series: bool = False
) -> InputDecision:
    """Decide what `recordings` are.

    Args:
        recordings: The change itself, two states, or some states spread over a series. Each is
            [rows, columns] or [frames, rows, columns], as recorded: grey levels are not converted.
        settings: `input` overrides the decision; `steps`, `sideband` and `distance` imply it.
        is_series: Whether the recordings are from a series. Grey levels without any evidence are
            then phase maps, because a loading series starts with less than a fringe.

    Raises:
        AmbiguousInputError: If the evidence supports two readings, or none.
    """
    if settings.input:
        return InputDecision(settings.input, "set by the user")
    if np.asarray(recordings[0]).dtype.kind not in "iuf":
        return InputDecision("phase", "complex values")
    if np.ndim(recordings[0]) == 3 and np.shape(recordings[0])[0] > 1:
        return _classify_stacks(recordings, settings)
    for name in ("sideband", "sideband_radius", "distance"):
        if settings.is_set(name):
            return InputDecision("holograms", f"{name} is set")
    if settings.is_set("steps"):
        return InputDecision("frames", "steps is set")
    shapes = {np.shape(recording) for recording in recordings}
    if len(shapes) > 1:
        raise InputError(f"the states must have one shape, got {' and '.join(map(str, shapes))}")
    if np.ndim(recordings[0]) not in (2, 3) or not np.size(recordings[0]):
        return InputDecision("phase", "the default")  # whose validation names the mistake
    images = [validate_frames(recording, "a state")[0] for recording in recordings]
    return _classify_images(images, settings, is_series)


def _classify_stacks(
    recordings: Sequence[ArrayLike], settings: AcquisitionSettings
) -> InputDecision:
    stack = validate_frames(recordings[0], "frames")
    # In pure noise a fifth of the pixels wrap, and speckle frames can look the same.
    is_phase = (_has_jumps(_sample_lines(frame), 0.12) for frame in stack[-2:])
    if not settings.is_set("steps") and all(is_phase):
        raise AmbiguousInputError(
            f"the {len(stack)} images of a state have the 2π jumps of phase maps. A state is one "
            "phase map; for a series use measure_series, or an output ending in .zarr. If they "
            "are phase-stepped intensities, set input (--input) to frames or fringes"
        )
    # The phase of a single state's speckle is random, so a speckled stack is already a change.
    if len(recordings) == 1 and not settings.is_set("distance") and has_speckled_mean(stack):
        return InputDecision("fringes", "one stack with speckle contrast")
    return InputDecision("frames", "several images for each state")


def _classify_images(
    images: Sequence[Frames], settings: AcquisitionSettings, is_series: bool
) -> InputDecision:
    samples = [sample for image in images if (sample := _sample_lines(image))]
    if any(map(_has_jumps, samples)):
        return InputDecision("phase", "2π jumps")
    is_radians = images[0].dtype.kind == "f" and all(
        spans_one_cycle(sample.low, sample.high) for sample in samples
    )
    if is_radians and any(-0.1 < sample.span - TWO_PI < 1e-3 for sample in samples):
        return InputDecision("phase", "floats that span 2π")
    is_signed = any(sample.low < 0 for sample in samples)
    if len(images) == 1:
        is_carrier = samples and samples[0].count_swings().count >= _MIN_CARRIER_SWING_COUNT
        if is_signed or not is_carrier or not _detect_sideband(images):
            return InputDecision("phase", "one map without contrary evidence")
        if settings.transmission or settings.aberration:
            return InputDecision("holograms", "a sideband")
        raise AmbiguousInputError(
            "the image has a carrier and no 2π jumps, so it looks like one hologram, not like "
            f"wrapped phase. Give the hologram of a second state, or {_CHOICE}"
        )
    if sideband := _detect_sideband(images):
        if not _is_change_outside_sideband(images[0], images[-1], sideband):
            if is_radians and is_signed and not _is_speckle_hologram(images[-1], sideband):
                raise AmbiguousInputError(
                    "the images are smooth waves of both signs: either holograms whose mean was "
                    f"subtracted, or phase maps of less than one fringe; {_CHOICE}"
                )
            return InputDecision("holograms", "a sideband and no 2π jumps", sideband)
        if not (is_radians and is_signed):
            raise AmbiguousInputError(
                "the images have a periodic pattern, as holograms do, but they differ outside "
                f"its sideband, as phase maps or ordinary video frames do; {_CHOICE}"
            )
    if is_radians:
        return InputDecision("phase", "floats within 2π, and no sideband that changes")
    is_saturated = any(find_saturated_pixels(image[None]).mean() > 0.02 for image in images)
    if is_series and not is_saturated:
        return InputDecision("phase", "a series of grey levels with no sideband")
    raise AmbiguousInputError(
        "the images have no sideband, as off-axis holograms do, and no 2π jumps, as phase maps do. "
        "Single speckle frames and in-line holograms need phase steps. For phase maps of less "
        "than one fringe, set input (--input) to phase"
    )


def _sample_lines(image: Frames) -> LineSample | None:
    valid = np.isfinite(image)
    return LineSample(image, valid, _LINE_COUNT) if valid.any() else None


def _has_jumps(sample: LineSample | None, max_wrap_fraction: float = 1) -> bool:
    """Return whether `sample` wraps, between at most `max_wrap_fraction` of adjacent pixels.

    A sharp edge between two levels is no wrap, because nothing crosses the middle level.
    """
    if sample is None:
        return False
    wrap_count, middle_count = sample.count_jumps()
    if wrap_count < MIN_JUMP_COUNT or middle_count <= wrap_count / 10:
        return False
    # A cosine whose phase varies quickly also steps from one extreme to the other.
    wrap_fraction = wrap_count / len(sample.values)
    is_cosine = wrap_fraction > 0.02 and sample.has_cosine_histogram()
    return wrap_fraction <= max_wrap_fraction and not is_cosine


def _detect_sideband(images: Sequence[Frames]) -> Sideband | None:
    """Return the sideband of `images`, if its density is evidence against white noise."""
    stack = np.stack(images)
    try:
        sideband = find_sideband(stack)
    except InputError:
        return None
    power, standard_error = estimate_power_spectrum(stack[:2])
    is_inside = sideband.compute_grid_distance(power.shape) < 1
    is_significant = power[is_inside].mean() > (1.1 + 2 * standard_error) * np.median(power)
    return sideband if is_significant else None


def _is_change_outside_sideband(first: Frames, last: Frames, sideband: Sideband) -> bool:
    """Return whether two images differ mainly outside `sideband`, which holograms do not."""
    first_mean, last_mean = (np.nanmean(image[::7, ::7], dtype=float) for image in (first, last))
    gain = np.clip(last_mean / first_mean, 0.5, 2) if min(first_mean, last_mean) > 0 else 1
    power = estimate_power_spectrum(first[None])[0]
    change = estimate_power_spectrum((last - np.float32(gain) * first)[None])[0]
    is_inside = sideband.compute_grid_distance(power.shape) < 1
    is_inside |= sideband.twin().compute_grid_distance(power.shape) < 1
    excess = change - np.median(change)
    outside_change = excess[~is_inside].sum()
    return bool(outside_change > max(10 * excess[is_inside].sum(), 0.5 * power[is_inside].sum()))


def _is_speckle_hologram(hologram: Frames, sideband: Sideband) -> bool:
    return is_speckle_field(demodulate_hologram(hologram, sideband), sideband.radius)
