"""Train a text classifier through its own DataLoader, with length buckets. Run it again to resume.

It learns which package of Python's standard library a docstring is from, so it downloads nothing.

python examples/classify_text.py [RUN_FOLDER]
polyaccel run -n 2 examples/classify_text.py
"""

import ast
import random
import re
import sys
import zlib
from pathlib import Path

import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

import polyaccel as pa

RUN = sys.argv[1] if len(sys.argv) > 1 else "runs/text"
PACKAGES = ("asyncio", "email", "importlib", "logging", "unittest")
EPOCHS, VOCABULARY, WIDTH = 6, 8192, 32


def read_docstrings():
    kinds = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef
    for label, package in enumerate(PACKAGES):
        for path in sorted(Path(ast.__file__).with_name(package).glob("*.py")):
            for node in ast.walk(ast.parse(path.read_bytes())):
                if isinstance(node, kinds) and (text := ast.get_docstring(node)):
                    words = re.findall(r"\w+|\S", text.lower())[:64]
                    tokens = [1 + zlib.crc32(word.encode()) % (VOCABULARY - 1) for word in words]
                    yield text.splitlines()[0], torch.tensor(tokens), label


class LengthBuckets:
    """Batches of texts of about one length, so that little of a batch is padding."""

    def __init__(self, samples, batch_size):
        self.lengths = [len(tokens) for _, tokens, _ in samples]
        self.starts = range(0, len(samples), batch_size)

    def __len__(self):
        return len(self.starts)

    def __iter__(self):
        noisy = [length * random.uniform(0.8, 1.25) for length in self.lengths]
        order = sorted(range(len(noisy)), key=noisy.__getitem__)
        batches = [order[start : start + self.starts.step] for start in self.starts]
        return iter(random.sample(batches, len(batches)))


def collate(samples):
    titles, tokens, labels = zip(*samples, strict=True)
    return list(titles), pad_sequence(tokens, batch_first=True), torch.tensor(labels)


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, WIDTH, padding_idx=0)
        self.head = nn.Linear(WIDTH, len(PACKAGES))
        self.embedding.weight.data *= 0.1

    def forward(self, tokens):
        return self.head(self.embedding(tokens).sum(1) / (tokens > 0).sum(1, keepdim=True).sqrt())


def main():
    pa.set_backend("torch")
    pa.init_distributed()
    pa.set_seed(0)

    samples = list(read_docstrings())
    train, test = [one for i, one in enumerate(samples) if i % 5], samples[::5]
    # The DataLoaders of a one-process script. Their batches are split over the ranks.
    buckets = LengthBuckets(train, batch_size=32)
    loader = pa.Loader(DataLoader(train, batch_sampler=buckets, collate_fn=collate, num_workers=1))
    tests = pa.Loader(DataLoader(test, batch_size=64, collate_fn=collate))

    model = pa.parallelize(Classifier())
    optimizer, scaler = torch.optim.Adam(model.parameters(), lr=2e-2), pa.LossScaler()
    mean = pa.Mean()
    state = {"model": model, "optimizer": optimizer, "scaler": scaler, "data": loader, "loss": mean}
    if pa.resume(RUN, state):
        pa.print_main(f"resumed at step {loader.step}")

    for epoch in range(loader.epoch, EPOCHS):
        for _, tokens, labels in loader:
            with scaler.accumulate(model, 2, last=loader.is_last):
                with pa.autocast():
                    loss = nn.functional.cross_entropy(model(tokens), labels)
                step = scaler.step(loss, optimizer, clip=1.0)
            mean.update(loss)
            if step.stepped and loader.index % 10 == 9:
                pa.save_checkpoint(RUN, state, step=loader.step, keep=2)
        pa.print_main(f"epoch {epoch}: loss {mean.compute():.4f}")
        mean.reset()

    model.eval()
    mistakes = []
    with torch.no_grad(), pa.autocast():
        for titles, tokens, labels in tests:
            titles, guesses, labels = tests.gather((titles, model(tokens).argmax(-1), labels))
            rows = zip(titles, guesses.tolist(), labels.tolist(), strict=True)
            mistakes += [(title, guess) for title, guess, label in rows if guess != label]
    for title, guess in mistakes[:3]:
        pa.print_main(f"not {PACKAGES[guess]}: {title}")
    pa.print_main(f"test accuracy: {1 - len(mistakes) / len(test):.4f}")


if __name__ == "__main__":
    main()
