"""Ways to run an exported graph, and the choice between them."""

import os

# ONNX Runtime reads this once, as it loads. Without it, it reports its use to Microsoft.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
