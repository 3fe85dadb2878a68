"""Pictures: where they come from, how they are prepared, and which are near-duplicates."""
