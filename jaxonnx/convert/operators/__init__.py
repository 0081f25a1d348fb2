"""Operators that only graphs have, and adapters for old revisions. `lookup` imports every module here."""
