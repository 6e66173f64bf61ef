"""The fused modules that families share: each takes the place of a stock class."""
