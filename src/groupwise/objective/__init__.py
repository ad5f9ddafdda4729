"""Advantages, surrogates, aggregation and the gate audit: pure functions."""
