"""Train a small Keras network on scikit-learn's digits with `fit`. Run it again to resume.

python examples/train_keras.py [RUN_FOLDER]
KERAS_BACKEND=jax POLYACCEL_PRECISION=bf16 polyaccel run -n 2 examples/train_keras.py
"""

import sys

import keras
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import polyaccel as pa
from polyaccel_keras import Checkpoint

RUN = sys.argv[1] if len(sys.argv) > 1 else "runs/keras"
EPOCHS = 10

pa.set_backend(keras.backend.backend())  # Before any layer is made, as it sets their precision.
pa.set_seed(0)

x, y = load_digits(return_X_y=True)
x_train, x_test, y_train, y_test = train_test_split(x.astype("float32") / 8, y, random_state=0)
x_train, x_test = x_train - x_train.mean(0), x_test - x_train.mean(0)
train = pa.Loader((x_train, y_train), batch_size=128, shuffle=True)
test = pa.Loader((x_test, y_test), batch_size=128)

model = keras.Sequential(
    [keras.Input((64,)), keras.layers.Dense(128, activation="gelu"), keras.layers.Dense(10)]
)
model.compile(
    keras.optimizers.SGD(0.1, momentum=0.9),
    keras.losses.SparseCategoricalCrossentropy(from_logits=True),
    metrics=["accuracy"],
)
model = pa.parallelize(model)

checkpoint = Checkpoint(RUN, every=10)
model.fit(train, epochs=EPOCHS, callbacks=[checkpoint], verbose=2)
if not checkpoint.interrupted:
    _, accuracy = model.evaluate(test, verbose=0)
    pa.print_main(f"test accuracy: {accuracy:.4f} ({model.dtype_policy.name})")
