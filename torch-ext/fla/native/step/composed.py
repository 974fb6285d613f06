"""The step as three ops in turn, each on the route that it chooses."""

from torch import Tensor

from ..conv import ops as conv
from ..delta_rule import ops as delta_rule
from ..norm.ops import NORM
from .call import Inputs, Options, convolution_of, norm_of, recurrence_of


def in_turn(inputs: Inputs, options: Options) -> tuple[Tensor]:
    convolved = conv.UPDATE(*convolution_of(inputs, options))[0].mT
    (o,) = delta_rule.UPDATE(*recurrence_of(inputs, options, convolved))
    return (NORM(*norm_of(inputs, options, o))[0].flatten(2),)
