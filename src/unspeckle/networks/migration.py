"""Conversion of the weights of a format 1 model to the current networks."""

from torch import Tensor
from torch.nn import functional

# The attribute names that make up a weight's key.
_RENAMED_ATTRIBUTES = {
    "pilot": "coarse_estimator",
    "gauge": "residual_estimator",
    "cascade": "smoother",
    "finisher": "fusion_head",
    "lens": "defect_refiner",
    "judge": "shrinkage",
    "assessor": "shrinkage",
    "spotter": "detector",
    "see": "embedding",
    "see_data": "data_embedding",
    "see_noise": "noise_embedding",
    "see_result": "result_embedding",
    "see_finer": "finer_embedding",
    "scale": "scale_embedding",
    "think": "backbone",
    "doubt": "shrinkage_head",
    "vote": "weight_head",
    "report": "feature_head",
    "renewal": "restoration_head",
    "own_size": "energy_gain",
    "side_effect": "learned_synthesis",
}
# The output layers that have more channels in format 2. A channel of zeros has no effect.
_EXTENDED_LAYERS = (
    "residual_estimator.stage.layers.2.",
    "residual_estimator.stage.layers.3.",
    "fusion_head.stage.layers.3.1.",
)


def migrate_weights(weights: dict[str, Tensor], expected: dict[str, Tensor]) -> dict[str, Tensor]:
    """Give format 1 `weights` the keys and channel counts of the state dictionary `expected`."""
    migrated = {}
    for stored_key, weight in weights.items():
        key = ".".join(_RENAMED_ATTRIBUTES.get(name, name) for name in stored_key.split("."))
        if key in expected and key.startswith(_EXTENDED_LAYERS):
            added_count = max(len(expected[key]) - len(weight), 0)
            weight = functional.pad(weight, (0, 0) * (weight.ndim - 1) + (0, added_count))
        migrated[key] = weight
    return migrated
