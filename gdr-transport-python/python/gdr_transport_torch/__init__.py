"""The backend "gdrt" of torch.distributed.

Every `import torch` imports this module and calls `register`. So it lies outside `gdr_transport`, and loads nothing
until a process group is made.
"""

import sys

__all__ = ["register"]


def register() -> None:
    """Make the backend known. PyTorch calls it, unless TORCH_DEVICE_BACKEND_AUTOLOAD is 0."""
    import torch.distributed as dist  # noqa: PLC0415

    if dist.is_available():
        dist.Backend.register_backend("gdrt", _make_group, devices=["cpu", "cuda"])


def _autoload() -> None:
    try:
        register()
    # An error here would end the import of PyTorch, even in programs that do not use this backend.
    except Exception as error:  # noqa: BLE001
        import logging  # noqa: PLC0415

        version = getattr(sys.modules.get("torch"), "__version__", "")
        logging.getLogger("gdr_transport").warning(
            "the backend gdrt is not available in PyTorch %s: %s", version, error
        )


def _make_group(*arguments: object) -> object:
    from ._group import Group  # noqa: PLC0415

    return Group(*arguments)  # type: ignore[arg-type]
