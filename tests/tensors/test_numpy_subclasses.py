"""NumPy's subclasses have arithmetic of their own, which must not decide a norm."""

import numpy as np
import pytest

import polyaccel as pa

CALLS = {
    "norm": lambda x: pa.clip_grad([x], 1.0).grads[0],
    "tensor_norm": lambda x: pa.clip_grad([x], 1.0, mode="tensor_norm").grads[0],
    "value": lambda x: pa.clip_grad([x], 1.0, mode="value").grads[0],
    "agc": lambda x: pa.clip_grad(np.ones(x.shape), 0.1, mode="agc", params=x).grads,
    "grad_norm": pa.grad_norm,
    "all_finite": pa.all_finite,
    "find_nonfinite": pa.find_nonfinite,
    "unscale": lambda x: pa.LossScaler().unscale([x])[0][0],
}


@pytest.fixture(params=CALLS)
def call(request):
    pa.set_backend("numpy")
    return CALLS[request.param]


@pytest.mark.parametrize("mask", [[False, False, True], np.ma.nomask])
def test_a_masked_array_is_refused(call, mask):
    with pytest.raises(pa.errors.InvalidTypeError, match=r"masked array.*filled\(0\)"):
        call(np.ma.array([3.0, 4.0, np.nan], mask=mask))


def test_a_matrix_is_read_as_an_array(call):
    array = np.array([[1.0, 2.0], [3.0, 4.0]])
    np.testing.assert_array_equal(call(array.view(np.matrix)), call(array))
