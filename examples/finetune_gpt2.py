"""Fine-tune GPT-2, or any causal language model of transformers, on a text file.

    pip install transformers tqdm
    python examples/finetune_gpt2.py book.txt
    polyaccel run -n 2 examples/finetune_gpt2.py book.txt --precision bf16
    polyaccel run -n 8 --parallel shard examples/finetune_gpt2.py book.txt --model Qwen/Qwen3-4B
    POLYACCEL_PARALLEL=offload python examples/finetune_gpt2.py book.txt --stream --recompute
    POLYACCEL_PRECISION=fp8 python examples/finetune_gpt2.py book.txt

SIGTERM saves and stops. The same command resumes, in any layout and on any number of ranks.
The finished model is written to OUTPUT/model, for `from_pretrained`.
"""

import argparse
import sys
from pathlib import Path

import torch
from huggingface_hub import snapshot_download
from tqdm import tqdm
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import polyaccel as pa


def positive(text):
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not positive")
    return int(text)


parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
parser.add_argument("text", type=Path, help="a UTF-8 text file")
parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
parser.add_argument("--output", type=Path, default=Path("runs/gpt2"), help="a folder")
parser.add_argument("--epochs", type=positive, default=1)
parser.add_argument("--block", type=positive, default=128, help="tokens in a sample")
parser.add_argument("--batch-size", type=positive, default=8, help="samples, over all ranks")
parser.add_argument("--accumulate", type=positive, default=4, help="batches in an update")
parser.add_argument("--save-every", type=positive, default=50, help="updates")
parser.add_argument("--rate", type=float, default=5e-5, help="the learning rate")
parser.add_argument("--precision", help="bf16, fp16, auto, or the default: fp32")
parser.add_argument("--recompute", action="store_true", help="trade time for memory")
parser.add_argument("--stream", action="store_true", help="no host holds the whole model")
args = parser.parse_args()
try:
    text = args.text.read_text(encoding="utf-8-sig")
except (OSError, UnicodeDecodeError) as error:
    parser.error(f"cannot read {args.text}: {error}")

pa.set_backend("torch")
world = pa.init_distributed()
if args.batch_size < world.data_size:
    parser.error(f"--batch-size must give each of the {world.data_size} data ranks a sample")

with pa.main_process_first():  # One rank downloads, and the others find it cached.
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    config = AutoConfig.from_pretrained(args.model)
    if args.stream and not Path(args.model).is_dir():
        args.model = snapshot_download(args.model, allow_patterns=["*.json", "*.safetensors"])
longest = getattr(config, "max_position_embeddings", args.block)
if not 2 <= args.block <= longest:
    parser.error(f"--block must be from 2 to {longest}")

tokens = tokenizer(text, verbose=False)["input_ids"]
if len(tokens) < args.batch_size * args.block:
    parser.error(f"{args.text} has {len(tokens)} tokens, too few for --batch-size and --block")
samples = torch.tensor(tokens).unfold(0, args.block, args.block)
loader = pa.Loader(samples, args.batch_size, shuffle=True, drop_last=True)
total = args.epochs * len(loader)

# parallelize takes rank 0's weights, so the others need none. With --stream, each rank reads its
# own shards from the files, which must then have the model's own tensors, as most do.
if world.is_main and not args.stream:
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
else:
    with pa.empty_parameters():
        model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
pa.set_seed(0)
model = pa.parallelize(model, recompute=args.recompute).train()
optimizer = torch.optim.AdamW(model.parameters(), lr=args.rate)
scaler = pa.LossScaler(args.precision)
mean = pa.Mean()

checkpoints = args.output / "checkpoints"
state = {"model": model, "optimizer": optimizer, "scaler": scaler, "loader": loader}
if pa.resume(checkpoints, state):
    pa.print_main(f"resumed at batch {loader.step}")
elif args.stream:
    pa.load_checkpoint(args.model, into=model, cast=True)

bar = tqdm(total=total, initial=loader.step, unit="batch", disable=not world.is_main)
stop = pa.stop_requested()  # From here on, SIGTERM waits for the end of an update.
saving = None
while loader.step < total and not stop:
    for batch in loader:
        updates = loader.step % args.accumulate == 0 or loader.step == total
        with pa.no_sync(model, enabled=not updates):
            with pa.autocast(args.precision):
                loss = model(input_ids=batch, labels=batch, use_cache=False).loss
            if updates:
                scaler.step(loss, optimizer, clip=1.0)
            else:
                scaler.backward(loss)
        mean.update(loss)
        bar.update()
        if not updates:
            continue
        bar.set_postfix(loss=mean.compute())
        mean.reset()
        stop = pa.stop_requested()
        if stop or loader.step == total or loader.step % (args.save_every * args.accumulate) == 0:
            saving = pa.save_checkpoint(
                checkpoints, state, step=loader.step, keep=2, blocking=False
            )
        if stop:
            break
bar.close()
if saving is not None:
    saving.wait()

if loader.step < total:
    pa.print_main(f"stopped at batch {loader.step}; run the same command to resume")
    sys.exit()
pa.export_checkpoint(model, args.output / "model")
if world.is_main:
    tokenizer.save_pretrained(args.output / "model")
    print(f"finished at batch {loader.step}; the model is in {args.output / 'model'}")
