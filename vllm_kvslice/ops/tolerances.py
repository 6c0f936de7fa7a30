"""States how far a correct kernel may be from its float64 reference."""

import torch

# These are relative errors, by the type of the result. Rounding to bfloat16 alone causes 0.0017.
TOLERANCE = {torch.bfloat16: 0.005, torch.float16: 0.001, torch.float32: 2e-5, torch.float64: 1e-12}


def eight_bit_query(deviation: float) -> float:
    """Return the error that a wide item on `kvslice_int4` may add, given its logits' deviation.

    Such an item rounds the query to 8 bits, which moves a result by about 0.006 times that
    deviation. In exact arithmetic, the worst of 20,000 random rows moves by 0.027 times it. The
    item also rounds its weights to bfloat16.
    """
    return 0.005 + 0.03 * deviation
