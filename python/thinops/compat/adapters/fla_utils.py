"""fla's name for the default device."""

import torch

# Unlike is_available(), device_count() leaves the CUDA driver unstarted.
SERVES: dict[str, dict[str, object]] = {
    "fla.utils": {"device": "cuda" if torch.cuda.device_count() else "cpu"},
}
