"""All that a project keeps on disk."""
