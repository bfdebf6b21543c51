"""Finding where a map holds a signal, from the agreement of the input with the de-noised phase.

The agreement is the local mean cosine of the residual. A network extrapolates fringes into pure
noise, where its sigma grows only slowly; the agreement drops at the object's edge.
"""

from typing import NamedTuple

import numpy as np

from unspeckle.core.arrays import BoolArray, FloatArray
from unspeckle.core.phase import find_residues
from unspeckle.denoising.false_constants import find_resampled_noise, find_unmodulated_noise
from unspeckle.denoising.outline import interpolate_outline, locate_outline
from unspeckle.denoising.pyramid import (
    BLOCK_SIZE,
    WINDOW_WIDTHS,
    build_pyramid,
    compute_local_maximum,
    compute_local_mean,
    dilate_by_disc,
    repeat_blocks,
    smooth_blocks,
    sum_blocks,
    sum_over_areas,
    sum_rectangles,
    upsample,
)
from unspeckle.denoising.residual import SIGNIFICANCE, Residual

CHANCE_AGREEMENT = 0.06  # what a network's fit to fine pure noise reaches
# An area holds no signal below this fraction of the nearby object's agreement.
NOISE_FRACTION = 0.25
CORE_SIGMA = 0.4  # radians; below this the network follows fringes
MAX_AREA_SIGMA = 0.6  # radians; above this over an area it has lost them
MAX_PIXEL_SIGMA = 1.2  # radians; above this a pixel's phase is unknown
# The deficit of an area sums, over its blocks, the object's agreement times the shortfall from the
# edge's agreement. At high coherence a hole of radius 11 pixels has this deficit.
MIN_INVALID_DEFICIT = 3.0
MIN_FAINT_HOLE_BLOCK_COUNT = 40  # in a faint object, any deficit over this many blocks is a hole
MIN_LOST_BLOCK_COUNT = 24
# An invalid area is pure noise if it has this many blocks and that deficit. A network's fit to
# coarse noise leaves no deficit, so this many blocks beyond the radius from any signal suffice too.
MIN_PURE_NOISE_BLOCK_COUNT = 56
MIN_PURE_NOISE_RADIUS = 8  # blocks
MIN_CORE_BLOCK_COUNT = 40  # a smaller core amid noise can occur by chance
MAX_COARSE_RESIDUE_DENSITY = 1 / 60  # per pixel; pure noise of grain g has π / g²
MIN_COARSE_NOISE_SIGMA = 0.08  # radians
CLOSING_RADIUS = 12  # blocks; bridges the gaps between the residues of grains up to about 60 pixels
# In a tile without doubt, the agreement exceeds both of these and sigma is under CORE_SIGMA.
MIN_EVIDENT_AGREEMENT = 0.35
MIN_EVIDENT_FRACTION = 0.6  # of the largest agreement nearby


class Validity(NamedTuple):
    """Boolean maps of shape [rows, columns].

    Attributes:
        valid: The de-noised phase is a measurement.
        pure_noise: The pixel lies in an area with no signal, so it is not valid. A small patch in
            which the fringes cannot be followed is neither, nor is the band around the valid
            pixels in which the object's edge may lie.
    """

    valid: BoolArray
    pure_noise: BoolArray


def find_signal(residual: Residual, sigma: FloatArray) -> Validity:
    """Classify the pixels of one tile.

    Args:
        residual: The residual of the network's output.
        sigma: The network's uncertainty in radians, with shape [rows, columns].
    """
    validity = Validity(residual.has_data & (sigma < MAX_PIXEL_SIGMA), np.zeros(sigma.shape, bool))
    is_lost = find_unmodulated_noise(residual)
    if not is_lost.any() and _is_evidently_signal(residual):
        return validity
    has_data = residual.count > 0
    cosines = build_pyramid(_sum_fitted_cosine(residual), len(WINDOW_WIDTHS))
    agreements = list(map(np.divide, cosines, residual.counts, strict=False))
    # In pure noise the cosine scatters as the sine does.
    noise = residual.standard_errors[0]
    expected, disagrees = _classify_blocks(agreements, noise)
    disagrees &= has_data
    is_lost |= residual.mean_sigmas[0] > MAX_AREA_SIGMA
    is_lost |= find_resampled_noise(residual, agreements[2])
    is_lost |= _find_coarse_noise(residual)
    is_lost &= has_data
    if not (disagrees.any() or is_lost.any()):
        return validity
    if np.array_equal(is_lost, has_data):
        return Validity(np.zeros(sigma.shape, bool), residual.has_data)
    is_faint = _find_faint_signal(residual, upsample(agreements[1], 2, noise.shape) > expected / 2)
    is_invalid, is_pure_noise = _select_areas(residual, disagrees & ~is_faint, is_lost, expected)
    if not is_invalid.any():
        return validity
    outline = locate_outline(residual, is_invalid, is_faint, MAX_AREA_SIGMA)
    is_trimmed = outline.is_outside | _find_chance_patches(residual, outline.is_outside, is_lost)
    valid = validity.valid & interpolate_outline(residual, is_trimmed, agreements[0] - expected / 2)
    if not is_pure_noise.any():
        return Validity(valid, validity.pure_noise)
    from scipy import ndimage

    # Each area of pure noise includes what was trimmed beside it.
    is_pure_noise = ndimage.binary_propagation(is_pure_noise, mask=is_trimmed & ~is_invalid)
    pure_noise = repeat_blocks(compute_local_maximum(is_pure_noise, 1), sigma.shape)
    return Validity(valid, pure_noise & ~dilate_by_disc(valid, outline.uncertainty))


def _is_evidently_signal(residual: Residual) -> bool:
    """Screen one row of each block for an agreement that leaves the full tests nothing to find."""
    if residual.sigma.max(where=residual.count > 0, initial=0) > CORE_SIGMA:
        return False
    window = np.s_[::BLOCK_SIZE]
    has_data = residual.has_data[window]
    cosine = np.cos(residual.phase[window] - residual.clean[window]) * has_data
    # Blocks of 2 of these rows and 8 columns have the size of those on level 1 of the pyramid.
    totals, counts = (
        build_pyramid(sum_rectangles(x, 2, 2 * BLOCK_SIZE), 2) for x in (cosine, has_data)
    )
    agreement, coarse_agreement = (x / (y + 1e-6) for x, y in zip(totals, counts, strict=True))
    limit = np.maximum(
        MIN_EVIDENT_FRACTION * compute_local_maximum(agreement, 3), MIN_EVIDENT_AGREEMENT
    )
    if ((agreement < limit) & (sum_blocks(residual.count, 2) > 0)).any():
        return False
    return not find_resampled_noise(residual, coarse_agreement).any()


def estimate_coherence(residual: Residual) -> FloatArray:
    """Return the coherence at each pixel, from the agreement over about 20 pixels."""
    cosine, count = (
        smooth_blocks(build_pyramid(values, 2)[1])
        for values in (_sum_fitted_cosine(residual), residual.count)
    )
    coherence = compute_coherence(cosine / (count + 1e-6))
    return upsample(coherence, 2 * BLOCK_SIZE, residual.phase.shape)


def compute_coherence(mean_cosine: FloatArray) -> FloatArray:
    """Return the coherence of two speckle fields whose phase difference has this mean cosine."""
    from scipy import special

    coherence = np.linspace(0, 1, 200)
    expected = np.pi / 4 * coherence * special.hyp2f1(0.5, 0.5, 2, coherence**2)
    return np.asarray(np.interp(mean_cosine, expected, coherence), np.float32)


def _sum_fitted_cosine(residual: Residual) -> FloatArray:
    """Exclude the blocks of unknown phase, where a network may return its input unchanged."""
    return residual.cosine_sum * (residual.sigma < MAX_AREA_SIGMA)


def _get_chance_agreement(noise: FloatArray) -> FloatArray:
    """Return the agreement of a fit to pure noise, which grows with the grain as `noise` does."""
    return np.maximum(0.75 * noise, CHANCE_AGREEMENT)


def _classify_blocks(
    agreements: list[FloatArray], noise: FloatArray
) -> tuple[FloatArray, BoolArray]:
    """Classify each block at the finest level that separates signal from noise significantly.

    Args:
        agreements: The agreement at each level of the pyramid.
        noise: The standard error of the agreement at level 0.

    Returns:
        The agreement of the nearby object, and True at the blocks that hold no signal.
    """
    object_agreement = compute_local_maximum(agreements[2], 2)
    # The coarsest window reaches furthest beyond the object.
    spill = NOISE_FRACTION * compute_local_maximum(agreements[-1], 2)
    is_noise = agreements[-1] < np.maximum(spill, CHANCE_AGREEMENT)
    for level in reversed(range(len(agreements) - 1)):
        agreement = agreements[level]
        step = 2**level
        level_noise = noise[::step, ::step]
        error = level_noise * (SIGNIFICANCE * WINDOW_WIDTHS[0] / WINDOW_WIDTHS[level])
        expected = upsample(object_agreement, 2 ** (2 - level), agreement.shape)
        threshold = NOISE_FRACTION * expected
        is_noise = repeat_blocks(is_noise, agreement.shape, 2)
        is_noise &= agreement < np.maximum(threshold, _get_chance_agreement(level_noise) + error)
        is_noise |= agreement < np.minimum(threshold, expected - error)
    return expected, is_noise


def _find_faint_signal(residual: Residual, is_strong: BoolArray) -> BoolArray:
    """Return the blocks around which the agreement outside `is_strong` is still significant."""
    noise = residual.standard_errors[0]
    is_weak = ~compute_local_maximum(is_strong, 1)
    weight = residual.count * (is_weak & (residual.sigma < CORE_SIGMA))
    agreement = compute_local_mean(residual.cosine_sum / (residual.count + 1e-6), weight, 3)
    fraction = compute_local_mean(weight / (residual.count + 1e-6), residual.count, 3)
    error = noise * (WINDOW_WIDTHS[0] / WINDOW_WIDTHS[3]) / np.sqrt(fraction + 1e-6)
    return np.asarray(agreement > _get_chance_agreement(noise) + SIGNIFICANCE * error)


def _select_areas(
    residual: Residual, disagrees: BoolArray, is_lost: BoolArray, expected: FloatArray
) -> tuple[BoolArray, BoolArray]:
    """Decide for whole connected areas of blocks.

    Args:
        residual: The residual of the tile.
        disagrees: True where the agreement shows no signal.
        is_lost: True where the network has no estimate.
        expected: The agreement of the nearby object.

    Returns:
        The invalid blocks, and those of them that are pure noise.
    """
    shortfall = NOISE_FRACTION * expected * residual.count - residual.cosine_sum
    deficit = expected * shortfall / BLOCK_SIZE**2
    area_deficit, lost_count, block_count = sum_over_areas(
        disagrees | is_lost, deficit, is_lost, disagrees
    )
    is_invalid = (area_deficit > MIN_INVALID_DEFICIT) | (lost_count > MIN_LOST_BLOCK_COUNT)
    is_invalid |= (area_deficit > 0) & (block_count > MIN_FAINT_HOLE_BLOCK_COUNT)
    is_invalid |= _find_chance_patches(residual, is_invalid, disagrees | is_lost)
    is_near_signal = compute_local_maximum(
        (residual.count > 0) & ~is_invalid, MIN_PURE_NOISE_RADIUS
    )
    area_deficit, block_count, remote_count = sum_over_areas(
        is_invalid, deficit, is_invalid, ~is_near_signal
    )
    has_no_signal = (area_deficit > MIN_INVALID_DEFICIT) & (
        block_count > MIN_PURE_NOISE_BLOCK_COUNT
    )
    is_far_from_signal = remote_count > np.minimum(MIN_PURE_NOISE_BLOCK_COUNT, block_count / 2)
    return is_invalid, has_no_signal | is_far_from_signal


def _find_chance_patches(
    residual: Residual, is_invalid: BoolArray, is_doubtful: BoolArray
) -> BoolArray:
    """Return the patches amid noise that resemble fringes by chance: none has a large core."""
    is_candidate = (residual.count > 0) & ~is_invalid
    core_count, contact_count, block_count, doubtful_count = sum_over_areas(
        is_candidate,
        residual.sigma < CORE_SIGMA,
        compute_local_maximum(is_invalid, 1),
        is_candidate,
        is_doubtful,
    )
    is_suspect = (contact_count > 0) | (2 * doubtful_count > block_count)
    return is_suspect & (core_count < MIN_CORE_BLOCK_COUNT)


def _find_coarse_noise(residual: Residual) -> BoolArray:
    """Return the blocks of noise so coarse that the network took it for noise-free fringes.

    Unlike fringes it has residues throughout, and the network keeps them. The area that they span
    is their morphological closing, which does not extend into an adjacent object.
    """
    is_passed_through = (residual.cosine_sum > 0.9 * residual.count) & (
        residual.sigma > MAX_AREA_SIGMA
    )
    if not is_passed_through.any():
        return is_passed_through
    input_count, output_count = (
        sum_blocks(np.pad(find_residues(np.where(residual.has_data, phase, np.nan)), (0, 1)))
        for phase in (residual.phase, residual.clean)
    )
    input_density, output_density = (
        compute_local_mean(count / (residual.count + 1e-6), residual.count, 2)
        for count in (input_count, output_count)
    )
    is_kept = (output_count > 0) & (3 * output_density > input_density)
    is_kept &= compute_local_maximum(input_density, 4) < MAX_COARSE_RESIDUE_DENSITY
    is_remote = ~compute_local_maximum(is_kept, CLOSING_RADIUS)
    is_enclosed = ~compute_local_maximum(is_remote, CLOSING_RADIUS)
    # Residues also line a step, such as the rim of a hole, around an area that is well measured.
    return is_enclosed & (residual.mean_sigmas[0] > MIN_COARSE_NOISE_SIGMA)
