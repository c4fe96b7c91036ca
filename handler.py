"""The entry point that Hugging Face Inference Endpoints loads."""

import sys
from pathlib import Path

# Some loaders import this file by path and leave its folder off sys.path.
sys.path.insert(0, str(Path(__file__).resolve().parent))

from conversation import EndpointHandler

__all__ = ["EndpointHandler"]
