"""An ordinary CUDA script. `polyaccel run --redirect --device simnpu` runs it as it is."""

import torch

torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(8, 32), torch.nn.GELU(), torch.nn.Linear(32, 1)).cuda()
optimizer = torch.optim.AdamW(model.parameters(), lr=0.02)
scaler = torch.amp.GradScaler("cuda")

for _ in range(100):
    x = torch.randn(64, 8, device="cuda")
    with torch.autocast("cuda"):
        loss = torch.nn.functional.mse_loss(model(x), x.sum(1, keepdim=True))
    optimizer.zero_grad()
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
print(f"loss {loss.item():.2f} on {loss.device}")
