"""PyTorch's own distributed tests, on Gloo and then under STRETTO_REPLACE_GLOO."""

import json
import sys
from pathlib import Path

import pytest
from ranks import run

# This asserts Gloo's own name. It must fail for the reason given, and no other.
ABOUT_GLOO = {"test_ddp_logging_data_cpu": "'ucc' != 'gloo'"}


def outcomes(file, *names, **environment):
    driver = Path(__file__).with_name("pytorch_suite.py")
    done = run(sys.executable, driver, file, *names, env=environment, timeout=1500)
    assert done.returncode == 0, done.stderr
    return json.loads(file.read_text())


@pytest.mark.timeout(3100)
def test_what_passes_on_gloo_passes_on_stretto(tmp_path):
    on_gloo = outcomes(tmp_path / "gloo.json")
    passed = [name for name, outcome in on_gloo.items() if outcome == "passed"]
    assert len(passed) >= 85
    record = tmp_path / "record"
    # The records only show that Stretto has run. At their default size they take many GB.
    traced = {"STRETTO_TRACE": str(record), "STRETTO_TRACE_MIB": "1"}
    ours = outcomes(tmp_path / "ours.json", *passed, STRETTO_REPLACE_GLOO="1", **traced)
    assert len(list(record.iterdir())) >= len(passed), "the tests did not run on Stretto"
    others = {name: outcome for name, outcome in ours.items() if outcome != "passed"}
    print(f"\nGloo passes {len(passed)}, and Stretto {len(passed) - len(others)} of those")
    unexplained = [
        f"{name}: {outcome}"
        for name, outcome in others.items()
        if name not in ABOUT_GLOO or ABOUT_GLOO[name] not in outcome
    ]
    assert not unexplained, "\n".join(unexplained)
