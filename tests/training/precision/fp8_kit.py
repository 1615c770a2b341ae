"""What the tests of fp8 share, on the CPU, on two ranks and on a GPU."""

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import polyaccel as pa

# A language that a small model can learn: each token decides the next. 7 x 9 is no multiple of 16.
TOKENS = (torch.randint(48, (420, 1), generator=torch.manual_seed(0)) + 5 * torch.arange(9)) % 48
X = torch.randn(3, 7, 32, generator=torch.manual_seed(0))


class Casts(TorchDispatchMode):
    """Lists the shape of each tensor that is rounded to fp8 inside it."""

    def __init__(self):
        super().__init__()
        self.shapes = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        if op.overloadpacket in (torch.ops.aten._to_copy, torch.ops.aten.to) and "float8" in str(
            result.dtype
        ):
            self.shapes.append(tuple(result.shape))
        return result


class Block(nn.Module):
    def __init__(self, width=32):
        super().__init__()
        self.up, self.down = nn.Linear(width, 2 * width, bias=False), nn.Linear(2 * width, width)

    def forward(self, x):
        return x + self.down(input=self.up(x).relu_())


def blocks(count=2):
    torch.manual_seed(0)
    return nn.Sequential(*(Block() for _ in range(count)))


def output_and_gradients(model, x=X):
    with pa.autocast():
        output = model(x)
    output.square().sum().backward()
    return output, [parameter.grad for parameter in model.parameters()]


def language_model(kind="llama"):
    """Two blocks, and an output layer that is tied to the embedding."""
    import transformers

    sizes = {"vocab_size": 48, "bos_token_id": None, "eos_token_id": None}
    sizes |= {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    if kind == "gpt2":
        sizes |= {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}
    else:
        sizes |= {"intermediate_size": 64, "num_key_value_heads": 2}
    config = transformers.AutoConfig.for_model(kind, tie_word_embeddings=True, **sizes)
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(config)


def adam(model):
    return torch.optim.AdamW(model.parameters(), 3e-3)


def losses(model, steps, optimizer=None):
    """The loss curve of the same script in whatever precision the variable names."""
    optimizer, scaler, curve = optimizer or adam(model), pa.LossScaler(), []
    for batch in pa.Loader(TOKENS[: 7 * steps], 7):
        with pa.autocast():
            loss = model(batch, labels=batch, use_cache=False).loss
        scaler.step(loss, optimizer, clip=1.0)
        curve.append(loss.detach())
    return torch.stack(curve).cpu()
