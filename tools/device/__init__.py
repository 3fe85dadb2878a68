"""Benchmarks of the device runtime."""
