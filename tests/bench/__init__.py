"""The benchmark: `python -m tests.bench`. The method is in docs/performance.md."""
