"""The modules and weights of quantised checkpoints, in any family."""
