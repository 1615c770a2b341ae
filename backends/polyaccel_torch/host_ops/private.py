"""The private names of torch's dispatcher that running an op on the host needs."""

from operator import attrgetter
from typing import Any

import torch

DispatchKey: Any = torch._C.DispatchKey
op_names = torch._C._dispatch_get_all_op_names
has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
key_for_device = torch._C._dispatch_key_for_device
schema = attrgetter("_schema")
