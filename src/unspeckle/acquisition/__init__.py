"""Camera frames and holograms to complex fields. Every function takes and returns arrays."""
