"""Measurement operators: how a measurement is made from a target. No Keras backend is started."""

from keras_cycle.operators.blur import Blur
from keras_cycle.operators.compose import Compose
from keras_cycle.operators.downsample import Downsample
from keras_cycle.operators.fourier import Fourier
from keras_cycle.operators.inpainting import Inpainting
from keras_cycle.operators.linear import LinearOperator
from keras_cycle.operators.mask import Mask
from keras_cycle.operators.matrix import Matrix
from keras_cycle.operators.operator import Operator
from keras_cycle.operators.psf_blur import PSFBlur
from keras_cycle.operators.radon import Radon

__all__ = [
    "Blur",
    "Compose",
    "Downsample",
    "Fourier",
    "Inpainting",
    "LinearOperator",
    "Mask",
    "Matrix",
    "Operator",
    "PSFBlur",
    "Radon",
]
