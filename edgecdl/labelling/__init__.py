"""Choose field images for a person to label, and take the answers back."""

from edgecdl.labelling.answers import import_labels
from edgecdl.labelling.questions import export_labels

__all__ = ["export_labels", "import_labels"]
