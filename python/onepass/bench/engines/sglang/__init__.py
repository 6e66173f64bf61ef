"""The benchmark's driver for SGLang."""
