"""Mixture of experts: routing, and moving tokens to their experts and back."""
