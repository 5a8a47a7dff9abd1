import os
import sys
from pathlib import Path

from hypothesis import settings

# Before any framework or cloud client loads: nothing may look for a TPU, a bucket or credentials.
os.environ.update(
    AWS_EC2_METADATA_DISABLED="true",
    HF_HUB_DISABLE_TELEMETRY="1",
    NO_GCE_CHECK="true",
    TPU_SKIP_MDS_QUERY="1",
    WANDB_ERROR_REPORTING="false",
    WANDB_MODE="offline",
)
sys.path.append(str(Path(__file__).parent / "support"))

settings.register_profile("seeded", derandomize=True, max_examples=40, deadline=None, database=None)
settings.load_profile("seeded")
