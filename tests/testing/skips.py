"""The checks that do not apply to each row. Any other skip would hide a lost feature."""

from polyaccel.testing import CHECKS

HOST = {
    "placement.tensors_move_to_and_from_the_host",
    "device.claims_pinned_memory",
    "device.claims_streams",
}
ONE_DEVICE = {"placement.tensors_move_between_devices"}
NO_FLOAT64 = {
    "placement.round_trip_float64",
    "device.claims_float64",
    "gradients.float64",
    "kernels.float64",
}
NO_BF16 = {"placement.round_trip_bfloat16", "device.claims_bf16", "gradients.bf16"}
NO_SPARSE = {"gradients.sparse_gradients_are_coalesced"}
NO_LAYOUTS = {
    "ranks.a_sharded_model_trains_as_one",
    "ranks.split_layers_train_as_one",
    "ranks.a_checkpoint_changes_its_layout",
}
NO_SHARDS = {"ranks.shards_count_once_in_a_norm", *NO_LAYOUTS}
SCALE_ON_HOST = {"precision.the_scaler_compiles"}
NO_COMPILER = {"device.claims_compile", "gradients.clipping_compiles", *SCALE_ON_HOST}
NO_AUTODIFF = {
    "gradients.value_and_grad_differentiates",
    "precision.scaling_rescues_small_fp16_gradients",
}
NO_HELD_GRADIENTS = {
    "gradients.parameters_are_clipped_in_place",
    "precision.one_call_steps_in_fp32",
    "precision.one_call_steps_in_bf16",
    "precision.one_call_steps_in_fp16",
    "precision.an_overflow_skips_the_step",
    "precision.unequal_micro_batches_weigh_as_one",
    "ranks.accumulated_data_parallel_equals_one_batch",
}
NO_MODELS = NO_HELD_GRADIENTS | {
    "placement.models_move_in_place",
    "checkpoints.a_background_save_takes_a_snapshot",
    "checkpoints.a_model_and_its_optimizer_resume",
}

KERNELS = {name for name in CHECKS if name.startswith("kernels.")}
JAX_ONLY = {
    "device.claims_dynamic_shapes",
    "device.claims_int64",
    "kernels.int64",
    "kernels.the_frameworks_own_samples",
}

SKIPS = {
    "torch": HOST | ONE_DEVICE | SCALE_ON_HOST,
    "jax": HOST | NO_FLOAT64 | NO_SPARSE | NO_MODELS | JAX_ONLY,
    "tensorflow": HOST | NO_HELD_GRADIENTS | NO_SHARDS,
    "numpy": HOST | ONE_DEVICE | NO_SPARSE | NO_SHARDS | NO_COMPILER | NO_AUTODIFF | NO_MODELS,
    "mindspore": (
        HOST | ONE_DEVICE | NO_BF16 | NO_SPARSE | NO_SHARDS | NO_COMPILER | NO_HELD_GRADIENTS
    ),
    "simnpu": (
        ONE_DEVICE
        | NO_FLOAT64
        | SCALE_ON_HOST
        | {"device.claims_pinned_memory", "device.claims_streams"}
    ),
}
for name in ("torch", "tensorflow", "numpy", "mindspore"):
    SKIPS[name] |= KERNELS
for name in SKIPS.keys() - {"torch"}:
    SKIPS[name] |= {"device.claims_fp8"}
