"""Run a command, and print its seconds and its peak resident memory in MB."""

import resource
import subprocess
import sys
import time

started = time.perf_counter()
result = subprocess.run(sys.argv[1:], check=False, capture_output=True)
if result.returncode not in (0, 3):  # a round that the gate refuses has done its work too
    sys.exit(result.stderr.decode())
seconds = time.perf_counter() - started
print(seconds, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024 / 1e6)
