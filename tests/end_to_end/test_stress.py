"""A short run of benchmarks/stress.py."""

import pytest
from support.programs import ROOT, python


@pytest.mark.slow
def test_random_kills_and_signals_end_in_the_unbroken_weights():
    output = python(ROOT / "benchmarks/stress.py", "--count", 8, "--per-job", 2, "--seed", 1, deadline=550)
    assert "8 kills and signals survived, 0 jobs failed" in output and "torchrun: " in output
