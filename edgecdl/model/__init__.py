"""The student and its teacher, and running them over images."""
