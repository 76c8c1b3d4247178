"""Two ranks train one model on two hosts, with an unmodified torch.distributed program.

tycoon run --nodes 2 -- torchrun examples/allreduce.py
"""

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
rank, ranks = dist.get_rank(), dist.get_world_size()
torch.manual_seed(rank)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1, bias=False))
optimiser = torch.optim.SGD(model.parameters(), lr=0.1)

# Each rank sees a different slope, so only together do they find the mean of them.
inputs = torch.ones(8, 1)
for _ in range(100):
    optimiser.zero_grad()
    torch.nn.functional.mse_loss(model(inputs), inputs * (rank + 1)).backward()
    optimiser.step()

print(f"rank {rank} of {ranks}: slope {model.module.weight.item():.3f}")
dist.destroy_process_group()
