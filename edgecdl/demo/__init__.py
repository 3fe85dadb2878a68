"""The whole loop on packaged images, through the public API."""

from edgecdl.demo.walkthrough import run_demo

__all__ = ["run_demo"]
