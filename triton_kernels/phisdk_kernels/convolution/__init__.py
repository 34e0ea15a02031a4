"""Two-dimensional convolution as an implicit matrix product, fastest in NHWC."""

from .plan import plan_conv2d, plan_conv2d_weight_gradient
from .rules import ConvolutionProblem, Window

__all__ = ["ConvolutionProblem", "Window", "plan_conv2d", "plan_conv2d_weight_gradient"]
