"""Choose field images for a person to label, and take the answers back."""

from edgecdl.labelling.steps import export_labels, import_labels

__all__ = ["export_labels", "import_labels"]
