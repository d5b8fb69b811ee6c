"""One training run, by us or by pcx, as a process of its own. It prints its figures as JSON.

    python _predictive_training.py ours|pcx-scan|pcx-unrolled DATA.npz WIDTH EPOCHS

pcx needs an older jax than the other peers do, so this file imports only what the chosen trainer needs.
"""

import json
import statistics
import sys
import time

import numpy as np

BATCH, STEPS, INFERENCE_RATE, LEARNING_RATE = 64, 20, 0.01, 3e-3


def build_workbench_trainer(sizes):
    from workbench.predictive import Network

    rules = {"inference_steps": STEPS, "inference_rate": INFERENCE_RATE}
    network = Network(sizes, activation=["linear", "tanh", "tanh"], output="softmax", **rules)
    return (lambda x, y: network.learn(x, y, learning_rate=LEARNING_RATE)), network.predict


def build_pcx_trainer(sizes, unrolled):
    import jax
    import optax
    import pcx
    import pcx.functional as pxf
    import pcx.nn as pxnn
    import pcx.predictive_coding as pxc
    import pcx.utils as pxu

    class Chain(pxc.EnergyModule):
        def __init__(self):
            super().__init__()
            self.linear_layers = [pxnn.Linear(sizes[k], sizes[k + 1]) for k in range(3)]
            self.nodes = [pxc.Vode(), pxc.Vode(), pxc.Vode(pxc.ce_energy)]
            self.nodes[2].h.frozen = True

        def __call__(self, signal, label):
            for k in range(2):
                signal = jax.numpy.tanh(self.nodes[k](self.linear_layers[k](signal)))
            self.nodes[2](self.linear_layers[2](signal))
            if label is not None:
                self.nodes[2].set("h", label)
            return self.nodes[2].get("u")

    per_sample = pxu.M(pxc.VodeParam | pxc.VodeParam.Cache).to((None, 0))
    free_values = pxu.M_hasnot(pxc.VodeParam, frozen=True)
    run_forward_pass = pxf.vmap(per_sample, in_axes=(0, 0), out_axes=0)(lambda x, y, *, model: model(x, y))

    @pxf.vmap(per_sample, in_axes=(0,), out_axes=None, axis_name="sample")
    def compute_total_energy(x, *, model):
        model(x, None)
        return jax.lax.psum(model.energy(), "sample")

    def compute_gradient(mask, x, model):
        with pxu.step(model, clear_params=pxc.VodeParam.Cache):
            return pxf.value_and_grad(mask.to([False, True]))(compute_total_energy)(x, model=model)[1][
                "model"
            ]

    def take_inference_step(_, x, *, model, value_optimizer):
        value_optimizer.step(model, compute_gradient(free_values, x, model))
        return (x,), None

    @pxf.jit()
    def train_batch(x, y, *, model, value_optimizer, weight_optimizer):
        with pxu.step(model, (pxc.STATUS.INIT, None), clear_params=pxc.VodeParam.Cache):
            run_forward_pass(x, y, model=model)
        value_optimizer.init(free_values(model))
        if unrolled:
            for step in range(STEPS):
                take_inference_step(step, x, model=model, value_optimizer=value_optimizer)
        else:
            pxf.scan(take_inference_step, xs=jax.numpy.arange(STEPS))(
                x, model=model, value_optimizer=value_optimizer
            )
        value_optimizer.clear()
        weight_optimizer.step(model, compute_gradient(pxu.M(pxnn.LayerParam), x, model), scale_by=1 / BATCH)

    pcx.RKG.seed(0)
    model = Chain()
    # Values of the batch's shape from the start, so that the second step does not compile again.
    for node, size in zip(model.nodes, sizes[1:], strict=True):
        node.h.set(jax.device_put(np.zeros((BATCH, size), np.float32)))
    value_optimizer = pxu.Optim(lambda: optax.sgd(INFERENCE_RATE))

    def scale_update(update, _):
        """Apply the factor of `parametrization.compute_rate_factor`, for two hidden layers of equal width."""
        return update * min(1, 256 / update.shape[1]) if update.ndim == 2 else update

    weight_optimizer = pxu.Optim(
        lambda: optax.chain(optax.adam(LEARNING_RATE), optax.stateless_with_tree_map(scale_update)),
        pxu.M(pxnn.LayerParam)(model),
    )

    def learn(x, y):
        train_batch(x, y, model=model, value_optimizer=value_optimizer, weight_optimizer=weight_optimizer)
        model.linear_layers[0].nn.weight.get().block_until_ready()

    def predict(x):  # in NumPy, which spares pcx a second compilation
        for k, layer in enumerate(model.linear_layers):
            x = (np.tanh(x) if k else x) @ np.asarray(layer.nn.weight.get()).T + np.asarray(
                layer.nn.bias.get()
            )
        return x

    return learn, predict


def main(trainer, path, width, epochs):
    data, sizes = dict(np.load(path)), [64, int(width), int(width), 10]
    learn, predict = (
        build_workbench_trainer(sizes)
        if trainer == "ours"
        else build_pcx_trainer(sizes, trainer == "pcx-unrolled")
    )
    rng, times, cpu_times = np.random.default_rng(0), [], []
    for _ in range(int(epochs)):
        order = rng.permutation(len(data["x"]))
        for rows in order[: len(order) // BATCH * BATCH].reshape(-1, BATCH):
            start, cpu_start = time.perf_counter(), time.process_time()
            learn(data["x"][rows], data["y"][rows])
            times.append(time.perf_counter() - start)
            cpu_times.append(time.process_time() - cpu_start)
    accuracy = np.mean(predict(data["test_x"]).argmax(axis=1) == data["test_labels"])
    medians = {"step": statistics.median(times[1:]), "cpu": statistics.median(cpu_times[1:])}
    print(json.dumps({"first": times[0], "accuracy": accuracy, **medians}))


if __name__ == "__main__":
    main(*sys.argv[1:])
