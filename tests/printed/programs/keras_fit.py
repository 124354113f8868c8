"""The first argument is Keras's `verbose`."""

import json
import os
import sys

import numpy

os.environ["KERAS_BACKEND"] = "torch"
import keras

x = numpy.random.default_rng(0).normal(size=(256, 4)).astype("float32")
model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1)])
model.compile("sgd", "mse", metrics=["mae"])
best = keras.callbacks.ModelCheckpoint(f"{sys.argv[2]}/best.keras", verbose=1, save_best_only=True)
history = model.fit(
    x, x.sum(1), epochs=4, validation_split=0.25, verbose=int(sys.argv[1]), callbacks=[best]
)
with open(f"{sys.argv[2]}/truth.json", "w") as file:
    json.dump(history.history["val_loss"], file)
