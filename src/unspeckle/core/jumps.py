"""Evidence on whether an image is wrapped phase: its 2π jumps, or what it has instead of them."""

import math
from functools import cached_property
from itertools import chain
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from unspeckle.core.arrays import BoolArray, FloatArray
from unspeckle.core.exceptions import AmbiguousInputError, InputError
from unspeckle.core.phase import TWO_PI, get_value_range, spans_one_cycle

MIN_JUMP_COUNT = 12  # fewer jumps than this establish no period
MIN_SWING_COUNT = 4  # on one line; this many without a jump suggest an intensity image
# Of the crossings of the levels next to the wrap. Phase maps reach 0.9, fringe images 0.3.
_MIN_WRAP_FRACTION = 0.6
_MIN_JUMP_HEIGHT = 0.55  # of the span
_MAX_SMOOTH_CURVATURE = 0.04  # cycles per pixel²
_MIN_ROUGH_CURVATURE = 0.1
_RADIANS_LINE_COUNT = 96
RADIANS_REMEDY = (
    "convert it to radians or pass numpy.exp(1j * radians); read_phase takes a period for files"
)


class JumpCounts(NamedTuple):
    """Counts of adjacent pixel pairs that straddle the wrap, and that straddle the middle level."""

    wrap_count: int
    middle_count: int


class Swings(NamedTuple):
    """The dark-bright transitions on the line at the 90th percentile, and the two levels."""

    count: float  # type: ignore[assignment]
    dark: float
    bright: float


class _Transitions(NamedTuple):
    """The passages through the middle third of the range, in order along the sampled lines."""

    line: NDArray[np.intp]
    position: FloatArray  # pixels along the line
    slope: FloatArray  # magnitude, in spans per pixel
    height: FloatArray  # in spans, over three times the length of the passage
    line_count: int


class LineSample:
    """Evenly spaced rows and columns of a map.

    Args:
        values: Real values, [rows, columns], in any unit.
        valid: True where `values` has data, [rows, columns]. At least one pixel is True.
        line_count: The maximum number of rows, and of columns, that are sampled.

    Attributes:
        low: The minimum of the whole map.
        high: The maximum of the whole map.
        span: `high` minus `low`.
        values: The lines concatenated, float32, with NaN between them and where there is no data.
    """

    def __init__(self, values: NDArray[np.number], valid: BoolArray, line_count: int = 400):
        self.low, self.high = get_value_range(values, valid)
        self.span = self.high - self.low
        self._lines_by_axis = []
        for plane, plane_valid in ((values, valid), (values.T, valid.T)):
            indices = np.flatnonzero(plane_valid.any(1))
            indices = indices[:: math.ceil(len(indices) / line_count)]
            lines = np.full((len(indices), plane.shape[1] + 1), np.nan, np.float32)
            np.copyto(lines[:, :-1], plane[indices], casting="unsafe", where=plane_valid[indices])
            self._lines_by_axis.append(lines)
        self.values: FloatArray = np.concatenate([lines.ravel() for lines in self._lines_by_axis])

    def count_jumps(self) -> JumpCounts:
        """Count the 2π jumps, taking the span as one period.

        In a phase map the wrap is a level like any other, crossed about as often as the levels
        next to it. Otherwise the large steps are speckle in an intensity image, and none counts.
        """
        if self.span == 0:
            return JumpCounts(0, 0)
        cycles = (self.values - self.low) / self.span
        lower = np.minimum(cycles[:-1], cycles[1:])
        upper = np.maximum(cycles[:-1], cycles[1:])
        is_direct = upper - lower < 1 - _MIN_JUMP_HEIGHT
        is_wrapped = upper - lower > _MIN_JUMP_HEIGHT
        straddles = [(lower < level) & (level <= upper) for level in (0.03, 0.97, 0.5)]
        crossings = [is_wrapped, *((is_direct & x) | (is_wrapped & ~x) for x in straddles)]
        # The outline of a background filled with the minimum also crosses levels: retry without it.
        for selection in (lower >= 0, lower > 0):
            wrap_count, low_count, high_count, middle_count = (
                int(np.count_nonzero(crossing & selection)) for crossing in crossings
            )
            if wrap_count and wrap_count >= _MIN_WRAP_FRACTION * max(low_count, high_count):
                is_cyclic = _has_cyclic_histogram(cycles, wrap_count)
                return JumpCounts(wrap_count if is_cyclic else 0, middle_count)
        return JumpCounts(0, middle_count)

    def count_swings(self) -> Swings:
        """Count the transitions between the darkest and the brightest third of the range."""
        count = max(
            float(np.quantile(np.bincount(axis.line, minlength=axis.line_count), 0.9))
            for axis in self._axes
        )
        return Swings(count, *self._levels)

    def has_blurred_jumps(self) -> bool:
        """Return whether the lines are sawtooth waves whose steep edges span several pixels.

        Steep and shallow transitions then alternate. In a wave, or in a random surface, the slope
        of a transition is at least as close to the next one as to the one after that. The steep
        edges also repeat or have one height, whereas the flank of a local feature fades along it.
        """
        # A blur leaves no sharp jump, not even at a noisy pixel.
        steps = np.diff(self.values)
        if np.count_nonzero(abs(steps) > 0.75 * self.span) >= 4:
            return False
        # Nor does it leave strong white noise, whose successive steps have a correlation of -0.5.
        power = np.nansum(steps**2)
        is_strong = np.mean(abs(steps[np.isfinite(steps)]) > 0.05 * self.span) > 0.4
        if is_strong and np.nansum(steps[1:] * steps[:-1]) < -0.35 * power:
            return False
        # Noise makes a blurred jump ragged; a moving average restores one edge.
        averaged = (self._find_transitions(_average_lines(x, 7)) for x in self._lines_by_axis)
        return any(map(_is_sawtooth, chain(self._axes, averaged)))

    def has_cosine_histogram(self) -> bool:
        """Return whether values accumulate at both extremes, and fill the range in between.

        A cosine has 20% of its values in each outer tenth of the range, and 26% in the middle four
        tenths. A ramp has 10% in each, a bump has one extreme, and a step has no middle.
        """
        dark, bright = self._levels
        finite = self.values[np.isfinite(self.values)]
        edges = dark + (bright - dark) * np.array([0.1, 0.3, 0.7, 0.9])
        fractions = np.bincount(np.searchsorted(edges, finite), minlength=5) / finite.size
        return bool(min(fractions[0], fractions[4]) > 0.135 and fractions[2] > 0.16)

    def has_uneven_spacing(self) -> bool:
        """Return whether the swings differ in length, as fringes do and a plane wave's do not."""
        for axis in self._axes:
            spacings = np.diff(axis.position)[axis.line[1:] == axis.line[:-1]]
            if len(spacings) >= axis.line_count:
                short, long = np.quantile(spacings, [0.1, 0.9])
                if long > 1.5 * short + 2:
                    return True
        return False

    @cached_property
    def _levels(self) -> tuple[float, float]:
        subsample = self.values[::3] if np.isfinite(self.values[::3]).any() else self.values
        dark, bright = np.nanquantile(subsample, [0.01, 0.99]).tolist()
        return dark, bright

    @cached_property
    def _axes(self) -> list[_Transitions]:
        return [self._find_transitions(lines) for lines in self._lines_by_axis]

    def _find_transitions(self, lines: FloatArray) -> _Transitions:
        dark, bright = self._levels
        third = (bright - dark) / 3
        line, position = np.nonzero((lines < dark + third) | (lines > bright - third))
        extremes = lines[line, position]
        is_dark = extremes < dark + third
        start = np.flatnonzero((is_dark[1:] != is_dark[:-1]) & (line[1:] == line[:-1]))
        length = position[start + 1] - position[start]
        slope = abs(extremes[start + 1] - extremes[start]) / (length * self.span)
        first = np.maximum(position[start] - length, 0)
        last = np.minimum(position[start + 1] + length, lines.shape[1] - 2)
        height = abs(lines[line[start], last] - lines[line[start], first]) / self.span
        return _Transitions(line[start], position[start] + length / 2, slope, height, len(lines))


def _average_lines(lines: FloatArray, width: int) -> FloatArray:
    padded = np.pad(lines, ((0, 0), (width // 2, width // 2)), constant_values=np.nan)
    return np.mean([padded[:, start : start + lines.shape[1]] for start in range(width)], axis=0)


def _is_sawtooth(transitions: _Transitions) -> bool:
    """Return whether steep edges of one height alternate with shallow ramps on many lines."""
    line, _, slope, height, line_count = transitions
    is_pair = line[1:] == line[:-1]
    is_triple = line[2:] == line[:-2]
    paired_line_count = len(np.unique(line[1:][is_pair]))
    if paired_line_count < max(0.25 * line_count, 8):
        return False
    log_slope = np.log(slope)
    differences = np.diff(log_slope)[is_pair]
    alternate_difference = 0.5  # with two transitions on a line, this requires a slope ratio of 3
    if np.count_nonzero(is_triple) >= MIN_JUMP_COUNT:
        alternate_differences = abs(log_slope[2:] - log_slope[:-2])[is_triple]
        alternate_difference = float(np.quantile(alternate_differences, 0.3))
    edges = np.flatnonzero(is_pair) + (differences > 0)
    low_height, high_height = np.quantile(np.nan_to_num(height[edges], nan=0.7), [0.2, 0.8])
    is_repeated = len(edges) > MIN_SWING_COUNT * paired_line_count
    # Wide edges are few, so that a random surface can alternate by chance: require more of them.
    edge_width = float(1 / np.median(slope[edges]))
    margin = 0.15 + max(edge_width - 12, 0) / 12
    return bool(
        np.quantile(abs(differences), 0.6) > 2 * alternate_difference + margin
        and (is_repeated or low_height > 0.68 * high_height)
    )


def _has_cyclic_histogram(cycles: FloatArray, wrap_count: int) -> bool:
    """Return whether the histogram of a noisy image is continuous from its maximum to its minimum.

    In heavy noise, large steps are no evidence. But a cosine accumulates at its extremes, and an
    intensity either becomes rare towards its maximum or saturates there.
    """
    steps = np.diff(cycles)
    curvature = np.diff(steps)
    is_varying = np.abs(steps[:-1]) + np.abs(steps[1:]) > 0  # excludes filled areas and gaps
    if not is_varying.any():
        return True
    roughness = np.abs(curvature - np.rint(curvature))
    is_smooth = 2 * np.count_nonzero(
        is_varying & (roughness < _MAX_SMOOTH_CURVATURE)
    ) > np.count_nonzero(is_varying)
    # A quiet background makes any image smooth on average, so it must be smooth at its jumps too.
    is_jump = np.abs(steps) > _MIN_JUMP_HEIGHT
    is_before_jump = is_varying[:-1] & ~is_jump[:-2] & ~is_jump[1:-1] & is_jump[2:]
    local_roughness = roughness[:-1][is_before_jump]
    is_rough = len(local_roughness) > 0 and np.median(local_roughness) > _MIN_ROUGH_CURVATURE
    if is_smooth and not is_rough:
        return True
    counts = np.bincount(np.minimum(64 * cycles[1:-1][is_varying], 63).astype(int), minlength=64)
    dark_count = counts[:2].sum()
    bright_count = counts[-2:].sum()
    is_saturated = counts[-1] > 2 * counts[-4:-1].mean() + 2 * math.sqrt(counts[-1])
    # The lowest bin may also hold dead pixels, so the next two bins can replace it.
    is_discontinuous = (
        bright_count > 4 * dark_count + 8
        or min(dark_count, counts[1:3].sum()) > 4 * bright_count + 8
    )
    reaches_extremes = dark_count + bright_count >= max(wrap_count / 10, counts.sum() / 2000, 8)
    return bool((is_smooth or reaches_extremes) and not is_saturated and not is_discontinuous)


def check_phase_appearance(
    sample: LineSample, name: str, remedy: str, period: float = TWO_PI
) -> None:
    """Reject a map without 2π jumps that is a blurred phase map or an image of cosine fringes.

    Args:
        sample: The lines of the map.
        name: The name of the map, for the message.
        remedy: How the caller can state that the map is phase, for the message.
        period: The values in one fringe if the map were phase: 2π, or the full grey-level range.

    Raises:
        AmbiguousInputError: If the map has either appearance.
    """
    swing_count, dark, bright = sample.count_swings()
    if swing_count < 2:
        return
    if bright - dark > 0.45 * period and sample.has_blurred_jumps():
        raise AmbiguousInputError(
            f"{name} has sawtooth fringes whose 2π jumps span several pixels, so it looks like a "
            "phase map that was blurred or resized as grey levels. Use the unfiltered wrapped "
            f"phase; if this is it, {remedy}"
        )
    if period == TWO_PI:
        is_cosine = swing_count >= MIN_SWING_COUNT and _is_normalised_intensity(sample)
    else:
        is_cosine = bright - dark > 0.7 * period and sample.has_cosine_histogram()
    if is_cosine:
        raise AmbiguousInputError(
            f"{name} alternates between {dark:.3g} and {bright:.3g} with no 2π jumps, so it looks "
            f"like cosine fringes or an intensity frame. Use the wrapped phase; if this is it, "
            f"{remedy}"
        )


def _is_normalised_intensity(sample: LineSample) -> bool:
    """Return whether `sample` is scaled to [0, 1] or [-1, 1]: exactly, or as noisy fringes."""
    if abs(sample.high - 1) < 0.01 and min(abs(sample.low), abs(sample.low + 1)) < 0.01:
        return True
    _, dark, bright = sample.count_swings()
    is_in_range = 0.6 < bright < 1.25 and (-0.15 < dark < 0.4 or -1.25 < dark < -0.75)
    return is_in_range and sample.has_cosine_histogram() and sample.has_uneven_spacing()


def check_radians(
    values: NDArray[np.number],
    valid: BoolArray,
    name: str,
    remedy: str,
    check_appearance: bool = True,
) -> None:
    """Reject floats that contradict the assumption that they are wrapped radians.

    A map with no evidence either way, such as one of less than a fringe, is accepted.

    Args:
        values: Floats, [rows, columns].
        valid: True where `values` has data, [rows, columns]. At least one pixel is True.
        name: The name of the map, for the message.
        remedy: How the caller can state the unit, for the message.
        check_appearance: Also apply `check_phase_appearance`.

    Raises:
        InputError: If `values` spans more than 2π, or wraps with a smaller period.
    """
    low, high = get_value_range(values, valid)
    description = f"{name} holds values from {low:g} to {high:g}"
    if not spans_one_cycle(low, high):
        raise InputError(
            f"{description}, more than the 2π of wrapped radians. "
            f"For degrees, grey levels or unwrapped radians (period 6.283185), {remedy}"
        )
    is_short = high - low < 0.7 * TWO_PI
    if not (is_short or check_appearance):
        return
    sample = LineSample(values, valid, _RADIANS_LINE_COUNT)
    wrap_count, middle_count = sample.count_jumps()
    # The tails of the noise on a constant phase also produce a few large steps.
    min_wrap_count = np.clip(middle_count / 5, MIN_JUMP_COUNT, _RADIANS_LINE_COUNT)
    is_periodic = middle_count >= MIN_JUMP_COUNT and wrap_count >= min_wrap_count
    if is_short and is_periodic and _has_full_height_jumps(sample):
        raise InputError(
            f"{description} and jumps by about {sample.span:.3g}, so it is not radians; {remedy}"
        )
    if check_appearance and not is_periodic:
        check_phase_appearance(sample, name, remedy)


def _has_full_height_jumps(sample: LineSample) -> bool:
    """Return whether the jumps cover the span, as wraps do and the steps of a crack do not."""
    steps = abs(np.diff(sample.values)) / sample.span
    is_jump = steps > _MIN_JUMP_HEIGHT
    adjacent_steps = steps[1:][is_jump[:-1]]
    adjacent_steps = np.fmin(adjacent_steps, 1 - adjacent_steps)
    return bool(np.median(steps[is_jump]) + np.median(np.nan_to_num(adjacent_steps)) > 0.88)
