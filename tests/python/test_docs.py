"""Runs what the README and the docs show."""

import re
import sys

import pytest
from manual import ON_LOOPBACK, PAGES, commands, shell_settings, snippets
from ranks import LOOPBACK, ROOT, run

from stretto import _cli

# For each page: what it leaves to the reader, and what must hold after its snippets.
AROUND = {
    "pytorch": ("", "assert dist.get_backend() == 'stretto'"),
    "streams": (
        "dist.init_process_group('stretto'); x, pending = torch.ones(3), []",
        "with stretto.Stream('a'): z = Exchange.apply(torch.ones(2, requires_grad=True))\n"
        "z.sum().backward(); work.wait(); pending[0].wait()\n"
        "assert pending[0].result()[0].tolist() == [2, 2] and x.shape == (4096, 1024)",
    ),
    "pipelines": (
        "import torch.distributed.checkpoint as dcp\n"
        "from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict\n"
        "dist.init_process_group('stretto'); x, target = torch.ones(2, 16, 4); folder = 'saved'\n"
        "build, loss_fn = lambda stage: torch.nn.Linear(4, 4), torch.nn.functional.mse_loss",
        "assert mine == [[0, 3], [1, 2]][dist.get_rank()] and pipe.evaluate(x, target) < loss",
    ),
    "models": (
        "import transformers; dist.init_process_group('stretto')\n"
        "model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_embd=12, n_layer=4))\n"
        "input_ids = labels = mask = torch.ones(8, 3, dtype=torch.long)",
        "assert cache.get_seq_length() == 6 and type(model).from_pretrained('tuned')",
    ),
    "recovery": (
        "dist.init_process_group('stretto')\n"
        "train = lambda group: exit() if dist.get_rank() == 0 else dist.barrier(group)",
        "assert dist.get_process_group_ranks(group) == [1]",
    ),
    "embeddings": ("", "assert pooled['user'].shape == (3, 64) and not pooled['item'][1].any()"),
}
TRAIN = """
import torch, torch.distributed as dist
dist.init_process_group("stretto")
dist.all_reduce(x := torch.ones(5))
assert x.sum() == 10
"""
RUN_HERE = ("pipelines", "embeddings", "recovery", "traces", "watch")
# These take their commands from the pages too.
RUN_ELSEWHERE = {
    "hosts": "test_hosts.py",
    "README": "../compat/test_first_hour.py",
    "pytorch": "../compat/test_first_hour.py",
    "cpp": "../compat/test_first_hour.py",
    "cuda": "../compat/test_first_hour.py",
}


def test_no_page_is_left_out():
    # devices/test_device_embedding.py runs the snippets that need a GPU.
    assert {page for page in PAGES if snippets(page, "python")} == {*AROUND, "cuda"}
    assert {page for page in PAGES if commands(page)} == {*RUN_HERE, *RUN_ELSEWHERE}


@pytest.mark.parametrize("page", AROUND)
def test_python_snippets_run(tmp_path, page):
    before, after = AROUND[page]
    parts = ["import stretto, torch, torch.distributed as dist", before, *snippets(page, "python")]
    (script := tmp_path / "page.py").write_text("\n".join([*parts, after]))
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", *LOOPBACK]
    done = run(*torchrun, script, cwd=tmp_path)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("page", RUN_HERE)
def test_commands_run(tmp_path, page):
    (tmp_path / "train.py").write_text(TRAIN)
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    settings = shell_settings(tmp_path) | ON_LOOPBACK
    for command in commands(page):
        done = run("sh", "-c", command, cwd=tmp_path, env=settings)
        assert done.returncode == 0, f"{command}\n{done.stdout}{done.stderr}"


def test_links_lead_somewhere():
    for page in PAGES.values():
        for path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / (path or page.name)
            assert target.exists(), (page.name, path)
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.M) if anchor else [""]
            anchors = [re.sub(r"[^\w-]", "", title.lower().replace(" ", "-")) for title in titles]
            assert anchor in anchors, (path, anchor)


def test_the_reference_has_the_whole_public_surface():
    text = PAGES["reference"].read_text()
    for line in (ROOT / "tools/surface.txt").read_text().splitlines():
        kind, item = line.split(" ", 1)
        if kind == "python":
            name, *arguments = item.split("(", 1)
            is_member = re.search(r"\.[A-Z]\w*\.\w+$", name)
            assert name.split(".")[-1] + ("" if is_member else f"({arguments[0]}") in text, line
        elif kind == "flag":
            command, flag = re.match(r"([a-z ]+) (\S+)", item).groups()
            assert re.search(rf"^\| `{command}.*{flag}", text, re.M), line
        elif kind != "c++":
            assert f"`{item}" in text, line


def test_every_commands_help_has_an_example_that_parses(capsys):
    lines = (ROOT / "tools/surface.txt").read_text().splitlines()
    for words in [[], *(line.split()[2:] for line in lines if line.startswith("command "))]:
        with pytest.raises(SystemExit):
            _cli.main([*words, "--help"])
        example = capsys.readouterr().out.splitlines()[-1].split(">")[0].split()
        assert example[: 2 + len(words)] == ["example:", "stretto", *words]
        assert _cli.make_parser().parse_args(example[2:][: _cli._own_words(example[2:])]).run
