"""Run methods over a sequence of domains, and report accuracy, forgetting and time."""
