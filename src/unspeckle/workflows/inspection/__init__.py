"""From recordings to the verdict on a part: one map, several views, a series, or a batch."""
