"""Benchmarks of a whole fleet."""
