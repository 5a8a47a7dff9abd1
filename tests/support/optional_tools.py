"""What a test does without a tool that `make test` doesn't install."""

import os

import pytest


def lacking(name, advice):
    """Skips the test, or fails it if TIMETRIAL_REQUIRE lists `name`."""
    if name in os.environ.get("TIMETRIAL_REQUIRE", "").split(","):
        pytest.fail(advice)
    pytest.skip(advice)
