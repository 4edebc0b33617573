import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform != "linux", reason="the campaign forks, and reads /proc"),
]


def run_campaign(*arguments):
    """In a process of its own, since it forks, and this one may hold TensorFlow's threads."""
    result = subprocess.run(
        [sys.executable, "-m", "tests.fault_injection", *arguments],
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def test_quick_campaign_injects_every_fault():
    output = run_campaign("--quick")
    for fault in ("SIGKILL while publishing", "full disk", "read", "write", "rename", "source"):
        assert fault in output


def test_rerun_discards_what_was_read_of_a_changed_source():
    assert "a source changed" in run_campaign("pose", "--trials", "source")


@pytest.mark.tft
def test_preprocess_resumes_after_sigkill():
    assert "SIGKILL" in run_campaign("preprocess")
