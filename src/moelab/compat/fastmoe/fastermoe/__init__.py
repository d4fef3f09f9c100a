"""`fmoe.fastermoe`: FasterMoE's settings, and its choice of the experts to shadow (He et al. 2022)."""
