"""Runs on each rank the `CHECKS` of a module of this folder: `run_checks.py MODULE DEVICE`."""

import importlib
import sys

import polyaccel as pa

if __name__ == "__main__":
    module, device = sys.argv[1:]
    checks = importlib.import_module(module).CHECKS
    pa.set_backend("torch", device)
    pa.init_distributed(timeout=200)
    for check in checks:
        check()
        pa.print_main("passed", check.__name__)
