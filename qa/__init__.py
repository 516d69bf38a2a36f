"""Checks beyond the tests. Run each from the root of a clone, as `python -m qa.NAME`."""
