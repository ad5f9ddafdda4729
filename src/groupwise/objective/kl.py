"""The KL penalty against the starting model."""

from torch import Tensor

# One token that has become very unlikely would otherwise decide the whole update.
_LARGEST_IN_GRADIENT = 5.0
_LARGEST_IN_FP32 = 80.0


def kl_slope(log_ratio: Tensor) -> Tensor:
    """The penalty's gradient at ln p, for x = ln p_ref - ln p."""
    return -log_ratio.clamp(max=_LARGEST_IN_GRADIENT).expm1()


def kl_estimate(log_ratio: Tensor) -> Tensor:
    return log_ratio.clamp(max=_LARGEST_IN_FP32).expm1() - log_ratio
