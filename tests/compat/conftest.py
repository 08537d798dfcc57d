import os
import sys
from pathlib import Path

os.environ["GLOO_SOCKET_IFNAME"] = "lo"
os.environ["OMP_NUM_THREADS"] = "1"
for name in [name for name in os.environ if name.startswith("STRETTO_")]:
    del os.environ[name]
sys.path += [str(Path(__file__).parents[2] / folder) for folder in ("tests/python", "tools")]
