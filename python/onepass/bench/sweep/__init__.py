"""Times every operation along series of sizes, to find those at which a plan chooses badly."""

from onepass.bench.sweep.run import sweep

__all__ = ["sweep"]
