import pytest


@pytest.fixture
def record():
    """A record with round, made-up figures: a win, a loss, and a case that no peer ran."""
    return {
        "gpu": "Test GPU",
        "source_hash": "0" * 64,
        "date": "2000-01-01",
        "versions": {"torch": "0.0"},
        "ceilings": {"launch_us": 1.0, "bytes_per_us": 2e6},
        "tests": {"passed": 7, "failed": 0},
        "cases": {
            "mtp-norm/t1": {"us": 2.0, "bytes": 100_000, "peers": {}, "not_measured": {}},
            "gqa-decode/b1-l1024": {
                "us": 4.0,
                "bytes": 4_000_000,
                "peers": {"cuDNN, attention alone": 8.0, "FlashAttention 3": 6.0},
                "not_measured": {},
            },
            "gqa-decode/b8-l8192": {
                "us": 200.0,
                "bytes": 300_000_000,
                "peers": {"cuDNN, attention alone": 160.0},
                "not_measured": {"FlashAttention 3": "TypeError: int | None"},
            },
        },
    }
