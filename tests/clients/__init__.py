"""A package, so that this conftest does not take the name of the other."""
