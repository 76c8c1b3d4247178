"""An ordinary PyTorch training loop, which knows nothing of Tycoon.

It waits for the card every `--sync-every` steps. On SIGTERM it prints when the card finished each step.
"""

import argparse
import json
import signal
import time

import torch

WIDTH = 8192


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--sync-every", type=int, default=1)
    sync_every = parser.parse_args().sync_every
    told = []
    signal.signal(signal.SIGTERM, lambda *_: told.append(True))
    placed = {"device": "cuda", "dtype": torch.bfloat16}
    layers = [part for _ in range(4) for part in (torch.nn.Linear(WIDTH, WIDTH, **placed), torch.nn.GELU())]
    model = torch.nn.Sequential(*layers)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
    inputs, targets = torch.randn(WIDTH, WIDTH, **placed), torch.randn(WIDTH, WIDTH, **placed)

    def step():
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(model(inputs), targets).backward()
        optimizer.step()
        done = torch.cuda.Event(enable_timing=True)
        done.record()
        return done

    first = step()
    first.synchronize()
    began, steps = time.monotonic(), []
    print("ready", flush=True)
    while not told:
        steps.append(step())
        if len(steps) % sync_every == 0:
            torch.cuda.synchronize()
    torch.cuda.synchronize()
    print(json.dumps([began + first.elapsed_time(done) / 1000 for done in steps]))


if __name__ == "__main__":
    main()
