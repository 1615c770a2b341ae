"""One small rule for each idiom. The first that takes a node wins."""

from polyaccel.migrate.rules import (
    amp,
    branches,
    conditions,
    devices,
    distributed,
    moves,
    repeated_tests,
    runtime,
    tensor_types,
)

RULES = (
    branches.collapse_statement,
    branches.collapse_expression,
    repeated_tests.fold,
    conditions.any_accelerator,
    tensor_types.alias,
    tensor_types.constructor,
    tensor_types.cast,
    moves.array_move,
    moves.move,
    moves.storage_function,
    amp.autocast,
    amp.scaler,
    amp.custom_function,
    distributed.ddp_devices,
    distributed.engine,
    devices.device_object,
    devices.device_name,
    devices.device_number,
    runtime.query,
    runtime.seed,
    runtime.set_device,
    runtime.count,
)
