"""Fits a line by DistributedDataParallel. Run it with: torchrun --nproc-per-node 2 ddp.py."""

import os

import torch
import torch.distributed as dist

device = torch.device("cpu")
if torch.cuda.is_available():
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    torch.cuda.set_device(device)
dist.init_process_group("gdrt")

model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1, device=device))
optimizer = torch.optim.SGD(model.parameters(), lr=0.2)
for _ in range(100):
    x = torch.randn(64, 1, device=device)
    optimizer.zero_grad()
    torch.nn.functional.mse_loss(model(x), 3 * x + 1).backward()
    optimizer.step()

if dist.get_rank() == 0:
    line = model.module
    print(f"{dist.get_world_size()} ranks found y = {line.weight.item():.2f} x + {line.bias.item():.2f}")
dist.destroy_process_group()
