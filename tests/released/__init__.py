"""Checks that programs and ledgers from version 0.1.0 keep working.

`python -m tests.released.make` ran that version, and saved a ledger and everything that the
version answered in tests/data/released. The tests ask the present code the same questions.
"""
