"""Checks that programs and ledgers from released versions keep working.

`python -m tests.released.make` ran each version, and saved a ledger and everything that the
version answered in tests/data/released. The tests ask the present code the same questions.
"""
