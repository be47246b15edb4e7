"""A trainer hands its model's weights to an inference process on the same GPU, after every few steps.

Run it with `gdrt run -n 2 python weights.py`. With no GPU it uses host memory.
"""

import torch

import gdr_transport as gdrt

VERSIONS = 3
STEPS_PER_VERSION = 20
WIDTH = 1024
WEIGHTS, ANSWER = 1, 2

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def train(model: torch.nn.Module, server: gdrt.Endpoint, question: torch.Tensor) -> None:
    """Teach the model to negate its input, and publish each version."""
    optimizer = torch.optim.Adam(model.parameters())
    for version in range(VERSIONS):
        for _ in range(STEPS_PER_VERSION):
            batch = torch.randn(64, WIDTH, device=DEVICE)
            optimizer.zero_grad()
            torch.nn.functional.mse_loss(model(batch), -batch).backward()
            optimizer.step()

        # The send waits for the optimizer's kernels by itself.
        server.send(list(model.state_dict().values()), WEIGHTS, word=version)
        torch.testing.assert_close(server.recv_array(ANSWER), model(question))


def serve(model: torch.nn.Module, trainer: gdrt.Endpoint, question: torch.Tensor) -> None:
    """Receive each version straight into the model, and answer with it."""
    for _ in range(VERSIONS):
        got = trainer.recv(list(model.state_dict().values()), WEIGHTS)
        print(f"version {got.word}: {got}")
        trainer.send_array(model(question), ANSWER)


def main() -> None:
    """Train on rank 0 and serve on rank 1."""
    world = gdrt.World.join()
    layers = torch.nn.Linear(WIDTH, WIDTH), torch.nn.GELU(), torch.nn.Linear(WIDTH, WIDTH)
    model = torch.nn.Sequential(*layers).to(DEVICE)
    role = train if world.rank == 0 else serve
    role(model, world.endpoint(1 - world.rank), torch.linspace(-1, 1, WIDTH, device=DEVICE))
    world.barrier()


if __name__ == "__main__":
    main()
