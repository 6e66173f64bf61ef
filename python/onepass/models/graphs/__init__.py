"""Decode steps as CUDA graphs, for ``generate`` and for ``GraphDecoder``."""
