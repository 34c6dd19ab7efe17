"""Train a Keras recommender on a stream that brings new items, and serve them as they come.

    python examples/new_items.py [URL]

It needs a server, such as that of `make serve`, and adds a version of the model `shop` to it. The
data is synthetic: each item gets a hidden appeal, and clicks are drawn from it with a fixed seed.
"""

import sys
import tempfile
import time

import keras
import numpy as np
import tensorflow as tf
from keras import layers

from varhouse.client import Client
from varhouse.client.keras import Publish

FIRST_ITEMS, NEW_ITEMS, ROUNDS = 200, 20, 3
WIDTH, IMPRESSIONS, BATCH = 8, 20_000, 500


def build(items, smaller=None):
    """Keras cannot grow an embedding, so more items mean a new model with the old rows."""
    item = keras.Input((), dtype="string", name="item")
    ids = layers.StringLookup(vocabulary=items, name="items")(item)
    rows = layers.Embedding(len(items) + 1, WIDTH, name="rows")(ids)  # Row 0 is for unknown items.
    net = keras.Model(item, layers.Dense(1, "sigmoid", name="head")(rows), name="shop")
    if smaller:
        known, *head = smaller.get_weights()
        new = np.repeat(known[:1], len(items) + 1 - len(known), axis=0)
        net.set_weights([np.concatenate([known, new]), *head])
    net.compile(keras.optimizers.Adam(0.05), "binary_crossentropy")
    return net


def stream():
    """Each round has the items so far, and impressions of them with whether they were clicked."""
    random = np.random.default_rng(0)
    appeal = random.beta(1, 2, FIRST_ITEMS + NEW_ITEMS * ROUNDS)
    for count in range(FIRST_ITEMS + NEW_ITEMS, len(appeal) + 1, NEW_ITEMS):
        shown = random.integers(count, size=IMPRESSIONS)
        clicks = (random.random(IMPRESSIONS) < appeal[shown]).astype(np.float32)
        yield [f"sku-{number}" for number in shown], clicks


def main(url):
    keras.utils.set_random_seed(0)
    items = [f"sku-{number}" for number in range(FIRST_ITEMS)]
    net = build(items)
    with Client(url) as client, tempfile.TemporaryDirectory() as folder:
        net.export(folder, verbose=False)  # The only export. All else goes as commits.
        model = client.model("shop", version=client.model("shop").add_version(folder))
        publish = Publish(model, every=20)

        for shown, clicks in stream():
            met = time.monotonic()
            new = sorted(set(shown).difference(items))
            items += new  # At the end, so that every known item keeps its row.
            net = build(items, net)
            batches = tf.data.Dataset.from_tensor_slices((shown, clicks)).batch(BATCH)
            net.fit(batches, callbacks=[publish], shuffle=False, verbose=0)

            (served,) = model.predict({"item": new}, min_revision=publish.revision).values()
            np.testing.assert_allclose(served, net(tf.constant(new)), rtol=1e-5)
            print(
                f"revision {publish.revision}: {len(new)} new items get the trainer's scores, "
                f"{served.min():.2f} to {served.max():.2f}, {time.monotonic() - met:.1f} s later"
            )


if __name__ == "__main__":
    main(sys.argv[1] if sys.argv[1:] else "http://127.0.0.1:8501")
