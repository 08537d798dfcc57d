"""examples/finetune.py, on a tiny model."""

import re
import sys

import tokenizers
import torch
import transformers
from language_models import make
from ranks import LOOPBACK, ROOT, run


def test_the_saved_model_has_learnt_the_text(tmp_path):
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"do": 3, "re": 4, "mi": 5}))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(tmp_path / "base")
    (base := make("llama")).save_pretrained(tmp_path / "base")
    (tmp_path / "song.txt").write_text("do re mi\r\n" * 50, encoding="utf-8-sig")
    torchrun = [sys.executable, "-m", "torch.distributed.run", *LOOPBACK, "--nproc-per-node=2"]
    arguments = ["song.txt", "tuned", "--model=base", "--context=6", "--steps=10"]
    done = run(*torchrun, ROOT / "examples/finetune.py", *arguments, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert len(re.findall(r"step \d+: loss", done.stdout)) == 10
    tuned = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "tuned")
    ids = torch.tensor([[3, 4, 5] * 2])
    assert tuned(ids, labels=ids).loss < base(ids, labels=ids).loss - 0.05
