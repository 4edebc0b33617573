import re
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.slow
@pytest.mark.parametrize("name", ["train_keras.py", "train_torch.py"])
def test_training_loss_decreases(name):
    command = [sys.executable, Path(__file__).parents[1] / "examples" / name]
    output = subprocess.check_output(command, text=True)
    first, _, last = map(float, re.findall(r"loss (\S+)", output))
    assert last < 0.6 * first
