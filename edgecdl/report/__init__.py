"""A project's history and its fleet, as one self-contained HTML page."""

from edgecdl.report.page import write_report

__all__ = ["write_report"]
