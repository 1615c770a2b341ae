"""examples/finetune_gpt2.py on the real distilgpt2, which it downloads."""

import functools
import shutil
import sys

import pytest

from tests.examples.running import run_example
from tests.processes import ROOT, run

pytestmark = pytest.mark.timeout(1800)

SENTENCE = "The purple heron files its taxes in a teapot every Thursday. "
BATCHES = 7  # So that the last update has one batch, and the others two.


@pytest.fixture
def finetune(tmp_path):
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    text = tmp_path / "text.txt"
    text.write_text(tokenizer.decode(tokenizer(SENTENCE * 50)["input_ids"][: BATCHES * 3 * 16]))
    options = ("--block=16", "--batch-size=3", "--accumulate=2", "--rate=2e-4")
    yield functools.partial(run_example, "finetune_gpt2", text, *options)
    shutil.rmtree(tmp_path)  # Each checkpoint is a gigabyte.


def loss_on_the_sentence(name):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    ids = AutoTokenizer.from_pretrained(name)(SENTENCE, return_tensors="pt")["input_ids"]
    return AutoModelForCausalLM.from_pretrained(name)(ids, labels=ids).loss.item()


@pytest.mark.parametrize("ranks", [1, 2])
def test_sigterm_stops_cleanly_and_the_run_resumes_to_the_same_model(finetune, tmp_path, ranks):
    finetune = functools.partial(finetune, ranks=ranks)
    whole = finetune(f"--output={tmp_path / 'whole'}")
    assert list(whole.losses) == list(range(1, BATCHES + 1))

    stopped = finetune(f"--output={tmp_path / 'broken'}", stop_at=3, by="SIGTERM")
    assert stopped.exit_code == 0, stopped.output
    assert "stopped at batch 4" in stopped.output
    assert not (tmp_path / "broken" / "model").exists()
    resumed = finetune(f"--output={tmp_path / 'broken'}")
    assert stopped.losses | resumed.losses == whole.losses
    assert min(resumed.losses) == 5

    one, other = (tmp_path / name / "model" / "model.safetensors" for name in ("whole", "broken"))
    assert one.read_bytes() == other.read_bytes()
    assert loss_on_the_sentence(other.parent) < loss_on_the_sentence("distilbert/distilgpt2") / 2


def test_a_run_stops_in_one_layout_resumes_in_another_and_exports(finetune, tmp_path):
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig

    tiny = tmp_path / "tiny"
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    config = LlamaConfig(vocab_size=50257, num_attention_heads=2, tie_word_embeddings=True, **sizes)
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config).bfloat16().save_pretrained(tiny)
    AutoTokenizer.from_pretrained("distilbert/distilgpt2").save_pretrained(tiny)
    finetune = functools.partial(finetune, f"--model={tiny}", "--rate=0.01")
    whole = finetune(f"--output={tmp_path / 'whole'}")

    broken = functools.partial(finetune, f"--output={tmp_path / 'broken'}", ranks=2)
    stopped = broken("--stream", POLYACCEL_PARALLEL="shard", stop_at=3, by="SIGTERM")
    assert "stopped at batch 4" in stopped.output
    resumed = broken("--recompute", POLYACCEL_PARALLEL="tensor=2")
    assert min(resumed.losses) == 5
    assert stopped.losses | resumed.losses == pytest.approx(whole.losses, abs=1e-4)
    one, other = (loss_on_the_sentence(tmp_path / name / "model") for name in ("whole", "broken"))
    assert other == pytest.approx(one, abs=1e-4)
    assert other < loss_on_the_sentence(tiny) - 0.05


def test_a_model_larger_than_the_device_and_fp8_need_no_edit(finetune, tmp_path):
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig

    small, tokenizer = tmp_path / "small", AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    tokenizer = tokenizer.train_new_from_iterator([SENTENCE], 288)
    sizes = {"hidden_size": 256, "intermediate_size": 1024, "num_hidden_layers": 6}  # 26 MB
    torch.manual_seed(0)
    config = LlamaConfig(vocab_size=288, num_attention_heads=2, **sizes)
    AutoModelForCausalLM.from_config(config).save_pretrained(small)
    tokenizer.save_pretrained(small)
    (tmp_path / "text.txt").write_text(SENTENCE * 10)

    def losses(name, *options, **settings):
        output = f"--output={tmp_path / name}"
        return finetune(f"--model={small}", output, "--recompute", *options, **settings).losses

    plain, device = losses("plain"), {"POLYACCEL_DEVICE": "simnpu", "SIMNPU_MEMORY": "12MB"}
    one = losses("one", "--stream", POLYACCEL_PARALLEL="offload", **device)
    two = losses("two", ranks=2, POLYACCEL_PARALLEL="shard,offload", **device)
    assert len(plain) > 2
    assert one == pytest.approx(plain, abs=1e-4)
    assert two == pytest.approx(plain, abs=1e-4)
    eight = losses("fp8", POLYACCEL_PRECISION="fp8")
    assert eight != plain
    assert eight == pytest.approx(plain, rel=0.05)


def test_mixed_precision_follows_full_precision(finetune, tmp_path):
    from transformers import AutoTokenizer, GPT2Config, GPT2LMHeadModel

    # A tiny GPT-2: a CPU that emulates half precision takes minutes over the real one.
    tiny = tmp_path / "tiny"
    GPT2LMHeadModel(GPT2Config(n_layer=1, n_head=1, n_embd=8)).save_pretrained(tiny)
    AutoTokenizer.from_pretrained("distilbert/distilgpt2").save_pretrained(tiny)
    full, half = (
        finetune(
            f"--model={tiny}", "--rate=0.05", f"--precision={name}", f"--output={tmp_path / name}"
        ).losses
        for name in ("fp32", "fp16")
    )
    assert half != full
    assert half == pytest.approx(full, abs=0.05)
    assert half[BATCHES] < half[1] - 0.2


@pytest.mark.parametrize(
    ("content", "reason"), [(None, "cannot read"), (b"\xff\xfe", "cannot read"), (b"Hi", "too few")]
)
def test_an_unusable_text_is_named(tmp_path, content, reason):
    text = tmp_path / "text.txt"
    if content is not None:
        text.write_bytes(content)
    done = run(
        [sys.executable, ROOT / "examples/finetune_gpt2.py", text], check=False, cwd=tmp_path
    )
    assert done.returncode == 2
    assert reason in done.stderr
    assert str(text) in done.stderr
