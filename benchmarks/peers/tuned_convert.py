"""The tuned script. Usage: tuned_convert.py scenes|rows|files|groups INPUT OUTPUT"""

import os
import sys

os.environ["OPENBLAS_NUM_THREADS"] = "1"  # Before numpy starts its threads.

from tuned_inputs import list_tasks, read_batches
from tuned_shards import write_shards

kind, pattern, output = sys.argv[1:]
write_shards(read_batches, list_tasks(kind, pattern), output, float_features={"color"})
