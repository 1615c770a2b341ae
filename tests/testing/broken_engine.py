"""Importing this breaks NumPy's collectives, in the way that the variable FAULT names."""

import atexit
import os
import time

import polyaccel as pa
from polyaccel_numpy.collectives import COLLECTIVES

gather = COLLECTIVES.gather


def own_values_twice(buffer):
    return gather(buffer)[[pa.get_rank()] * 2]


def refuse(*args):
    raise OSError("no such fabric")


def die(*args):
    os._exit(7)


def stall(*args, **kwargs):
    time.sleep(600)


match os.environ["FAULT"]:
    case "sum":
        COLLECTIVES.sum = lambda buffer: buffer * 2
    case "gather":
        COLLECTIVES.gather = own_values_twice
    case "join":
        COLLECTIVES.join = refuse
    case "crash":
        pa.barrier = die
    case "crash at exit" if pa.get_world_size() > 1:
        atexit.register(die)
    case "hang":
        pa.barrier = stall
