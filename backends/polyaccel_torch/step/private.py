"""The private names of torch's that only the step uses. A test checks that each exists."""

import torch

foreach_div = torch._foreach_div
