"""Train a small Keras network on scikit-learn's digits with TensorFlow. Run it again to resume.

python examples/train_tensorflow.py [RUN_FOLDER]
polyaccel run -n 2 examples/train_tensorflow.py
"""

import sys

import keras
import tensorflow as tf
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from tqdm import trange

import polyaccel as pa

RUN = sys.argv[1] if len(sys.argv) > 1 else "runs/tensorflow"
EPOCHS = 10

pa.set_backend("tensorflow")
world = pa.init_distributed()
pa.set_seed(0)  # The same seed, so every rank starts from the same weights.

x, y = load_digits(return_X_y=True)
x_train, x_test, y_train, y_test = train_test_split(x.astype("float32") / 8, y, random_state=0)
x_train, x_test = x_train - x_train.mean(0), x_test - x_train.mean(0)
loader = pa.Loader((x_train, y_train), batch_size=128, shuffle=True)

model = keras.Sequential(
    [
        keras.Input((64,)),
        keras.layers.Dense(128, activation="relu"),
        keras.layers.Dropout(0.1),
        keras.layers.Dense(10),
    ]
)
optimizer = keras.optimizers.Adam(1e-2)
optimizer.build(model.trainable_variables)
cross_entropy = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
mean = pa.Mean()


@tf.function(reduce_retracing=True)
def train_step(inputs, labels, weight):
    with tf.GradientTape() as tape:
        loss = cross_entropy(labels, model(inputs, training=True))
        weighted = loss * weight
    grads = pa.all_reduce(tape.gradient(weighted, model.trainable_variables), "mean")
    optimizer.apply(pa.clip_grad(grads, 1.0).grads)
    return loss


state = {"model": model, "optimizer": optimizer, "loader": loader, "loss": mean}
if pa.resume(RUN, state):
    pa.print_main(f"resumed at step {loader.step}")

for _ in (bar := trange(loader.epoch, EPOCHS, unit="epoch", disable=not world.is_main)):
    for inputs, labels in loader:
        loss = train_step(inputs, labels, tf.constant(loader.weight))
        mean.update(loss, loader.count)
        if loader.step % 10 == 0:
            pa.save_checkpoint(RUN, state, step=loader.step, keep=2)
    bar.set_postfix(loss=mean.compute())
    mean.reset()

accuracy = pa.Mean()
for inputs, labels in pa.Loader((x_test, y_test), batch_size=128):
    accuracy.update(tf.argmax(model(inputs), -1) == labels)
pa.print_main(f"test accuracy: {accuracy.compute():.4f}")
