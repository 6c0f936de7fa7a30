"""States how far a correct kernel may be from its float64 reference."""

import torch

# These are relative errors, by the type of the result. Rounding to bfloat16 alone causes 0.0017.
TOLERANCE = {torch.bfloat16: 0.005, torch.float16: 0.001, torch.float32: 2e-5, torch.float64: 1e-12}
