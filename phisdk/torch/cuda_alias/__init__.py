"""`PHISDK_CUDA_ALIAS=1`: "cuda" means the phi device, and "nccl" its process group."""

from __future__ import annotations

from phisdk.core.errors import InvalidArgumentError
from phisdk.torch.cuda_alias import names, namespace, tensor_types
from phisdk.torch.devices import RUNTIMES


def install() -> None:
    for runtime in RUNTIMES:
        if getattr(getattr(runtime.device, "torch_device", None), "type", None) == "cuda":
            raise InvalidArgumentError(
                f"{runtime.place} itself runs on torch.cuda, which PHISDK_CUDA_ALIAS would replace"
            )
    names.install()
    namespace.install()
    tensor_types.install()
