"""The benchmark's driver for vLLM."""
