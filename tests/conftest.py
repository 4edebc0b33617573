import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

# Set before any Google or AWS import, or those libraries probe the cloud metadata address.
os.environ.update(
    NO_GCE_CHECK="true",
    GCE_METADATA_HOST="127.0.0.1:9",
    GCE_METADATA_IP="127.0.0.1:9",
    GOOGLE_CLOUD_PROJECT="test-project",
    GOOGLE_APPLICATION_CREDENTIALS=str(Path(__file__).with_name("dummy_credentials.json")),
    STORAGE_EMULATOR_HOST="http://127.0.0.1:9",
    AWS_EC2_METADATA_DISABLED="true",
    AWS_ENDPOINT_URL="http://127.0.0.1:9",
    AWS_ACCESS_KEY_ID="test",
    AWS_SECRET_ACCESS_KEY="test",
    AWS_DEFAULT_REGION="us-east-1",
    TF_CPP_MIN_LOG_LEVEL="2",
)

settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=50, suppress_health_check=HealthCheck
)
settings.load_profile("seeded")


def pytest_ignore_collect(collection_path, config):
    """`-m tft` imports only modules with that marker: its environment lacks torch, grain and others."""
    is_test_module = collection_path.match("test_*.py")
    if config.option.markexpr == "tft" and is_test_module:
        return "mark.tft" not in collection_path.read_text() or None
    return None


@pytest.fixture(scope="session")
def samples():
    """The directory of real public files."""
    if not os.environ.get("SHARDMILL_SAMPLES"):
        pytest.skip("SHARDMILL_SAMPLES is not set")
    return Path(os.environ["SHARDMILL_SAMPLES"])
