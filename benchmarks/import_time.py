"""What `import compat; compat.apply_all()` adds to `import torch`, both timed in each fresh process."""

import statistics
import subprocess
import sys

PROGRAM = """
from time import perf_counter
start = perf_counter()
import torch
middle = perf_counter()
import compat
compat.apply_all()
print((perf_counter() - middle) / (middle - start))
"""

if __name__ == "__main__":
    shares = [float(subprocess.check_output([sys.executable, "-c", PROGRAM])) for _ in range(9)]
    print(f"import compat; compat.apply_all() adds {statistics.median(shares):.1%} to import torch")
