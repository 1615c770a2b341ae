"""Runs a program written for CUDA on the selected device.

This package decides what "cuda" means and who is told so. A backend's `redirect` part patches its
framework. Nothing heavy is imported until the program itself imports that framework, since a
script may first set variables such as `OMP_NUM_THREADS`.
"""

from polyaccel.redirect.activation import redirect_cuda
from polyaccel.redirect.runner import run_script

__all__ = ["redirect_cuda", "run_script"]
