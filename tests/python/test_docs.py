"""Runs what the README and the docs show. docs/contributing.md says how a page marks its
examples."""

import ast
import re
import sys

import pytest
from manual import ON_LOOPBACK, PAGES, blocks, lines_of, programs, shell_settings, snippets
from ranks import LOOPBACK, ROOT, run
from watched import needs_hooks

from stretto import _cli

TRAIN = """
import torch, torch.distributed as dist
dist.init_process_group("stretto")
dist.all_reduce(x := torch.ones(5))
assert x.sum() == 10
"""
# devices/test_device_embedding.py runs the programs that need a GPU.
PROGRAMS = {
    f"{page}-{number}": text
    for page in PAGES
    for number, text in enumerate(programs(page), 1)
    if page != "cuda"
}
# The other pages' commands build Stretto or need hosts: see compat/test_first_hour.py and
# test_hosts.py.
PAGES_WITH_COMMANDS = (
    "tutorial",
    "pipelines",
    "embeddings",
    "recovery",
    "traces",
    pytest.param("watch", marks=needs_hooks),
)


def test_every_python_snippet_parses():
    for page in PAGES:
        for text in snippets(page, "python"):
            ast.parse(text, page)


@pytest.mark.parametrize("name", PROGRAMS)
def test_python_programs_run(tmp_path, name):
    (script := tmp_path / "page.py").write_text(PROGRAMS[name])
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", *LOOPBACK]
    done = run(*torchrun, script, cwd=tmp_path)
    assert done.returncode == 0, done.stderr


def apply(diff, file):
    old, new = (line[1:] for line in diff.splitlines())
    assert old in file.read_text()
    file.write_text(file.read_text().replace(old, new))


@pytest.mark.parametrize("page", PAGES_WITH_COMMANDS)
def test_commands_run(tmp_path, page):
    (tmp_path / "train.py").write_text(TRAIN)
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    settings, output = shell_settings(tmp_path) | ON_LOOPBACK, ""
    for marker, language, text in blocks(page):
        if marker.startswith("file: "):
            (tmp_path / marker.removeprefix("file: ")).write_text(text)
        elif marker == "edits train.py":
            apply(text, tmp_path / "train.py")
        elif marker == "output":
            # The number of calls that DDP makes at its start depends on PyTorch's release.
            shown, printed = (re.sub(r"call \d+", "call", each) for each in (text, output))
            assert all(line in printed for line in shown.splitlines()), output
        elif language == "sh":
            for command in lines_of(text):
                done = run("sh", "-c", command, cwd=tmp_path, env=settings)
                output = done.stdout + done.stderr
                assert (done.returncode != 0) == (marker == "fails"), f"{command}\n{output}"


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
