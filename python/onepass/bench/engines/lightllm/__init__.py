"""LightLLM under ``onepass bench --engine``."""
