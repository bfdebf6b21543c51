"""The kinds of simulated scene. Each gives the probability of every trait."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class TraitProbabilities:
    """The probability that a scene has each trait; docs/simulator.md describes them."""

    coarse: float = 0.0
    severe: float = 0.0
    dense: float = 0.0
    rough: float = 0.0
    defects: float = 0.0
    cracks: float = 0.0
    edges: float = 0.0
    missing: float = 0.0
    glints: float = 0.0
    smoothed: float = 0.0
    clean: float = 0.0
    gaussian: float = 0.0
    shearography: float = 0.0
    # A random number is drawn for these only if their probability is given.
    fine: float | None = None
    faint: float | None = None
    specular: float | None = None
    lines: float | None = None
    masked: float | None = None
    decorrelated: float | None = None

    def sample_traits(self, rng: np.random.Generator) -> set[str]:
        return {
            trait
            for trait, probability in vars(self).items()
            if probability is not None and rng.random() < probability
        }


KINDS = {
    "holography": TraitProbabilities(),
    "shearography": TraitProbabilities(shearography=1),
    "dense": TraitProbabilities(dense=1),
    "severe": TraitProbabilities(severe=1),
    "steep": TraitProbabilities(dense=1, severe=1, fine=1),
    "faint": TraitProbabilities(faint=1),
    "coarse": TraitProbabilities(coarse=1),
    "specular": TraitProbabilities(specular=1, defects=1),
    "rough": TraitProbabilities(rough=1),
    "defects": TraitProbabilities(defects=1),
    "lines": TraitProbabilities(lines=1),
    "edges": TraitProbabilities(edges=1, cracks=1),
    "missing": TraitProbabilities(missing=1),
    "glints": TraitProbabilities(glints=1),
    "smoothed": TraitProbabilities(smoothed=1),
    "clean": TraitProbabilities(clean=1),
    "gaussian": TraitProbabilities(gaussian=1),
    "mixed": TraitProbabilities(
        coarse=0.28,
        severe=0.33,
        dense=0.28,
        rough=0.08,
        defects=0.28,
        cracks=0.18,
        edges=0.28,
        missing=0.1,
        glints=0.14,
        smoothed=0.12,
        clean=0.04,
        gaussian=0.03,
        shearography=0.2,
    ),
    "mixed-steep": TraitProbabilities(
        coarse=0.14,
        severe=0.18,
        dense=0.6,
        rough=0.04,
        defects=0.12,
        cracks=0.25,
        edges=0.35,
        missing=0.15,
        glints=0.1,
        smoothed=0.03,
        clean=0.03,
        gaussian=0.03,
        shearography=0.12,
    ),
    "mixed-severe": TraitProbabilities(
        coarse=0.08,
        severe=0.8,
        dense=0.9,
        rough=0.08,
        defects=0.35,
        cracks=0.08,
        edges=0.15,
        missing=0.04,
        glints=0.06,
        shearography=0.12,
        fine=0.55,
    ),
    "mixed-faint": TraitProbabilities(
        dense=0.08, defects=0.1, cracks=0.08, edges=0.2, missing=0.08, faint=1, decorrelated=0.06
    ),
    "mixed-specular": TraitProbabilities(
        dense=0.15, rough=0.15, defects=0.65, missing=0.08, specular=1, lines=0.12
    ),
    "mixed-rough": TraitProbabilities(
        coarse=0.04, severe=0.45, dense=0.3, rough=1, edges=0.06, missing=0.04, fine=0.75
    ),
    "mixed-defects": TraitProbabilities(
        coarse=0.15,
        severe=0.2,
        dense=0.12,
        rough=0.03,
        defects=0.9,
        cracks=0.06,
        edges=0.1,
        missing=0.05,
        glints=0.14,
        smoothed=0.08,
        shearography=0.2,
        lines=0.2,
    ),
    "mixed-edges": TraitProbabilities(
        coarse=0.15,
        severe=0.12,
        dense=0.08,
        defects=0.08,
        cracks=0.65,
        edges=0.6,
        glints=0.08,
        smoothed=0.06,
        shearography=0.12,
        masked=0.4,
        decorrelated=0.03,
    ),
}
