"""Builds the C++ core for setup.py."""
