"""Runs PyTorch's own distributed tests on "gloo": pytorch_suite.py OUT.json [TEST...]"""

import json
import multiprocessing
import os
import sys
import unittest
from pathlib import Path

os.environ |= {"BACKEND": "gloo", "WORLD_SIZE": "3", "CUDA_VISIBLE_DEVICES": ""}

import torch._dynamo  # noqa: F401  Imported once, before the ranks are forked.
from torch.testing._internal import common_utils
from torch.testing._internal.distributed.distributed_test import DistributedTest, TestDistBackend


class Suite(TestDistBackend, DistributedTest._DistTestBase):
    def setUp(self):
        super().setUp()
        self._start_processes(multiprocessing.get_context("fork").Process)


def outcome(name):
    result = unittest.TestResult()
    unittest.TestSuite([Suite(name)]).run(result)
    if problems := result.errors + result.failures:
        return "failed: " + problems[0][1]
    return "skipped" if result.skipped else "passed"


if __name__ == "__main__":
    common_utils.SEED = 1234
    names = sys.argv[2:] or unittest.defaultTestLoader.getTestCaseNames(Suite)
    Path(sys.argv[1]).write_text(json.dumps({name: outcome(name) for name in names}, indent=1))
