"""What the viewer computes, without Qt or napari."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from unspeckle.core.arrays import BoolArray, FloatArray
from unspeckle.denoising.estimation import Estimate
from unspeckle.inspection.verdict import Inspection
from unspeckle.workflows import chain
from unspeckle.workflows.inspection.part import inspect_part
from unspeckle.workflows.settings import Settings

type MapName = Literal["phase", "sigma", "unwrapped"]


@dataclass(frozen=True, eq=False)
class ViewerModel:
    """One map with its settings. Each result is computed by the chain on first use, and kept.

    The viewer builds a new model whenever an input changes, so a worker thread never sees a change.

    Attributes:
        data: Wrapped radians or a complex field, [rows, columns]. It may be a lazy array.
        mask: [rows, columns], True on the part.
        settings: The method, the model, the pixel size and the shear.
        criteria: Further keywords of `inspect_part`, such as `acceptance_size`.
    """

    data: ArrayLike
    mask: BoolArray | None = None
    settings: Settings = field(default_factory=Settings)
    criteria: dict[str, object] = field(default_factory=dict)

    @cached_property
    def measured(self) -> chain.MeasuredField:
        """The field of the phase change."""
        settings = self.settings.model_copy(update={"input": "phase"})
        return chain.acquire_field([np.asarray(self.data)], self.mask, settings)

    @cached_property
    def estimate(self) -> Estimate:
        """The de-noised phase and its uncertainty."""
        estimate = chain.estimate_phase(self.measured.field, self.measured.mask, self.settings)
        chain.check_has_fringes(estimate)
        return estimate

    @cached_property
    def result_maps(self) -> dict[str, FloatArray]:
        """The unwrapped phase, and the maps in physical units that the settings allow."""
        phase = chain.unwrap_estimate(self.measured.field, self.estimate)
        return chain.compute_result_maps([phase], self.settings, self.measured.pixel_size)

    @cached_property
    def inspection(self) -> Inspection:
        """The result of `inspect_part`, before any review."""
        return inspect_part(
            np.asarray(self.data),
            None,
            setup=self.settings,
            input="phase",
            mask=self.mask,
            **self.criteria,
        )

    def compute_map(self, name: MapName) -> FloatArray:
        """Return the map `name` as [rows, columns] in radians, with NaN where it is not valid."""
        if name == "phase":
            return self.estimate.phase
        if name == "sigma":
            return np.where(self.estimate.valid, self.estimate.sigma, np.nan)
        return self.result_maps["unwrapped"]
