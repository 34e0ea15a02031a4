"""What `import torch` calls. It stands apart so that phisdk is imported only if it is asked for."""

import os


def autoload() -> None:
    if os.environ.get("PHISDK_PLACE", "").strip():
        from phisdk.torch.activation import activate

        activate()
