"""The receiver against agents on real frameworks: `python -m tests.interop`. It is not in CI."""
