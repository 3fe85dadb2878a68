"""The files that pass between host and device."""
