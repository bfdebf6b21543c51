"""Phase unwrapping, and labelling of the regions that it connects."""

import warnings
from functools import partial

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import ndimage

from unspeckle.core.arrays import BoolArray, FloatArray
from unspeckle.core.exceptions import InputError
from unspeckle.core.lazy import apply_to_maps, is_labelled_or_lazy
from unspeckle.core.phase import (
    TWO_PI,
    find_residues,
    find_valid_pixels,
    to_phasor,
    validate_phase,
)
from unspeckle.unwrapping.boundaries import find_region_boundaries
from unspeckle.unwrapping.merging import count_cycles_by_merging

PATCH_SIZE = 16  # pixels
MAX_RESIDUE_PATCH_FRACTION = 0.85


class SeparateRegionsWarning(UserWarning):
    """The map has several regions, whose relative offsets are unknown multiples of 2π."""


def unwrap(
    phase: ArrayLike, *, mask: ArrayLike | None = None, sigma: ArrayLike | None = None
) -> FloatArray:
    """Add whole cycles to a wrapped map so that it is continuous. De-noise it first.

    Args:
        phase: A 2-D map of wrapped radians, or a complex field. NaN is no data. An xarray or Dask
            array is taken as by `denoise`, each map on its own.
        mask: True where the data is valid, with shape [rows, columns].
        sigma: The uncertainty from `estimate` in radians, with the same shape; NaN is unknown. A
            cut that cannot be avoided goes where it is large. With `sigma`, a step that divides
            the map, such as a through-crack, is returned as a band of NaN between two regions.

    Returns:
        Float32 radians, NaN where there is no data. Each connected region is shifted by whole
        cycles to bring its mean within π of zero, before any step divides it.

    Warns:
        SeparateRegionsWarning: If there are several regions, which `label_regions` numbers, or if
            a step divides the map.

    >>> unwrap(np.array([[2.0, 3.0, -2.3, -1.3]])).round(1)
    array([[-4.3, -3.3, -2.3, -1.3]], dtype=float32)
    """
    if is_labelled_or_lazy(phase):
        return apply_to_maps(partial(unwrap, mask=mask, sigma=sigma), phase)
    unwrapped, uncertainty = _unwrap_map(phase, mask, sigma)
    boundaries = find_region_boundaries(unwrapped, uncertainty)
    if sigma is not None:
        unwrapped[boundaries] = np.nan
    elif boundaries.any():
        message = (
            "a step divides the map, and the offset across it is unknown by a multiple of 2π; "
            "mask the step, or pass the sigma of `estimate`, to separate the regions"
        )
        warnings.warn(message, SeparateRegionsWarning, stacklevel=2)
    valid = np.isfinite(unwrapped)
    if not valid.all() and (region_count := ndimage.label(valid)[1]) > 1:
        message = (
            f"the valid pixels form {region_count} separate regions; each is unwrapped on its own, "
            "and their offsets from each other are unknown multiples of 2π"
        )
        warnings.warn(message, SeparateRegionsWarning, stacklevel=2)
    return unwrapped


def unwrap_regions(
    phase: FloatArray, sigma: FloatArray, *, split_regions: bool = True
) -> FloatArray:
    """As `unwrap`, without the warning, for a caller that handles separate regions.

    Args:
        phase: Wrapped radians with shape [rows, columns]; NaN is no data.
        sigma: The uncertainty in radians, with the same shape; NaN is unknown.
        split_regions: Return NaN along each step that divides the map.
    """
    unwrapped, uncertainty = _unwrap_map(phase, None, sigma)
    if split_regions:
        unwrapped[find_region_boundaries(unwrapped, uncertainty)] = np.nan
    return unwrapped


def _unwrap_map(
    phase: ArrayLike, mask: ArrayLike | None, sigma: ArrayLike | None
) -> tuple[FloatArray, FloatArray | None]:
    """Validate the arguments of `unwrap`; return the unwrapped phase and the validated `sigma`."""
    source = validate_phase(phase, mask)
    radians = source.to_radians()
    valid = source.valid
    uncertainty = None if sigma is None else _validate_sigma(sigma, valid)
    if _has_dense_residues(radians, valid):
        cycles = _count_cycles_by_minimum_cost_flow(radians, valid, uncertainty)
    else:
        cycles = count_cycles_by_merging(radians, valid, uncertainty)
    if valid.all():
        cycles -= round(float(cycles.mean() + radians.mean() / TWO_PI))
        cycles *= TWO_PI
        return np.add(radians, cycles, out=radians), uncertainty
    labels = ndimage.label(valid)[0]
    totals = np.bincount(labels.ravel(), (cycles + radians / TWO_PI).ravel())
    region_offsets = np.rint(totals / np.maximum(np.bincount(labels.ravel()), 1)).astype(np.float32)
    return np.where(
        valid, radians + TWO_PI * (cycles - region_offsets[labels]), np.nan
    ), uncertainty


def label_regions(phase: ArrayLike, *, mask: ArrayLike | None = None) -> NDArray[np.int32]:
    """Number the connected regions of a wrapped or unwrapped map from 1, with 0 for no data.

    Pixels connect through their sides. Phase can be compared only within one region.

    Args:
        phase: Radians or a complex field with shape [rows, columns]; NaN is no data.
        mask: True where the data is valid, with the same shape.
    """
    valid = find_valid_pixels(phase, mask, "phase")
    labels: NDArray[np.int32] = valid.astype(np.int32) if valid.all() else ndimage.label(valid)[0]
    return labels


def _validate_sigma(sigma: ArrayLike, valid: BoolArray) -> FloatArray:
    """Return `sigma` as float32, with 0 for NaN."""
    uncertainty = np.asarray(sigma, np.float32)
    if uncertainty.shape != valid.shape:
        raise InputError(f"sigma must have the shape {valid.shape}, got {uncertainty.shape}")
    if np.any((uncertainty < 0) | np.isinf(uncertainty), where=valid):
        raise InputError("sigma must not be negative or infinite where the phase is valid")
    return np.fmax(uncertainty, 0)


def _has_dense_residues(radians: FloatArray, valid: BoolArray) -> bool:
    """Return whether nearly every sampled patch has a residue, which defeats region merging."""
    residue_patch_count = 0
    patch_count = 1.0
    for top in range(0, len(radians), max(len(radians) // 12, PATCH_SIZE)):
        strip = np.s_[top : top + PATCH_SIZE]
        columns = np.nonzero(find_residues(np.where(valid[strip], radians[strip], np.nan)))[1]
        residue_patch_count += len(np.unique(columns // PATCH_SIZE))
        patch_count += np.count_nonzero(valid[strip]) / PATCH_SIZE**2
    return residue_patch_count > MAX_RESIDUE_PATCH_FRACTION * patch_count


def _count_cycles_by_minimum_cost_flow(
    radians: FloatArray, valid: BoolArray, sigma: FloatArray | None
) -> FloatArray:
    """Compute the whole cycles to add to each pixel that minimise the cost of the branch cuts."""
    import whirlwind

    coherence = 0.99 if sigma is None else 0.99 / np.hypot(1, sigma)
    # Missing pixels get zero coherence. The library's own mask misplaces the pixels beside a gap.
    solved, _ = whirlwind.unwrap(
        to_phasor(radians),
        np.where(valid, coherence, 0).astype(np.float32),
        nlooks=100,
        mask=np.ones_like(valid),
        bridge=False,
        conncomp_algorithm="linear",  # the labels are unused, and these cost nothing extra
    )
    cycles: FloatArray = np.rint((solved - radians) / TWO_PI)
    return cycles
