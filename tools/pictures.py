"""Makes the pictures in docs from real runs. It needs chromium."""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from playwright.sync_api import sync_playwright

ROOT = Path(__file__).resolve().parents[1]
DOCS = ROOT / "docs"
STRETTO = [sys.executable, "-m", "stretto"]
PIPELINE = """
import torch, torch.distributed as dist
from stretto import pipeline

dist.init_process_group("stretto")
stages = {
    stage: torch.nn.TransformerEncoderLayer(256, 4, 1024, dropout=0.0, batch_first=True)
    for stage in pipeline.stages("zbv")
}
pipe = pipeline.Pipeline(stages, schedule="zbv", microbatches=4, loss_fn=torch.nn.MSELoss())
for _ in range(6):
    pipe.step(torch.randn(8, 128, 256), torch.randn(8, 128, 256))
"""


def start_recorded(script: Path, ranks: int, folder: Path) -> subprocess.Popen[bytes]:
    launcher = [sys.executable, "-m", "torch.distributed.run", "--master-addr=127.0.0.1"]
    settings = os.environ | {"STRETTO_TRACE": str(folder / "traces")}
    command = [*launcher, f"--nproc-per-node={ranks}", script.name]
    return subprocess.Popen(command, cwd=script.parent, env=settings)


def photograph_report(folder: Path, last_part: str, picture: Path) -> None:
    """The picture ends with the element `last_part`."""
    subprocess.run([*STRETTO, "trace", "report", "traces"], cwd=folder, check=True)
    with sync_playwright() as playwright:
        offline = ["--host-resolver-rules=MAP * ~NOTFOUND", "--no-proxy-server"]
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=offline)
        page = browser.new_page(viewport={"width": 1100, "height": 1600}, offline=True)
        page.goto((folder / "report.html").as_uri())
        bottom = page.eval_on_selector(last_part, "part => part.getBoundingClientRect().bottom")
        page.screenshot(path=picture, clip={"x": 0, "y": 0, "width": 1100, "height": bottom + 12})


def picture_hang(folder: Path) -> None:
    with start_recorded(ROOT / "examples/hang.py", 4, folder) as job:
        try:
            for _ in range(60):
                time.sleep(2)
                doctor = subprocess.run(
                    [*STRETTO, "doctor", folder], capture_output=True, check=False
                )
                if b"Ranks 0-2 merely wait" in doctor.stdout:
                    break
            photograph_report(folder, "#chart", DOCS / "report_hang.png")
        finally:
            job.terminate()


def picture_pipeline(folder: Path) -> None:
    (folder / "train.py").write_text(PIPELINE)
    start_recorded(folder / "train.py", 2, folder).wait()
    photograph_report(folder, "#bandwidth", DOCS / "report_pipeline.png")


def picture_schedule(folder: Path) -> None:
    kind = ["dualpipev", "--ranks=2", "--microbatches=6"]
    (folder / "plan.csv").write_bytes(
        subprocess.check_output([*STRETTO, "schedule", "build", *kind])
    )
    show = [*STRETTO, "schedule", "show", "plan.csv", "--svg", str(DOCS / "schedule.svg")]
    subprocess.run(show, cwd=folder, check=True)


if __name__ == "__main__":
    for make in (picture_hang, picture_pipeline, picture_schedule):
        with tempfile.TemporaryDirectory() as scratch:
            make(Path(scratch))
