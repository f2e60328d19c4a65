import jax.numpy as jnp
import numpy as np
import optax
import pytest

import canter
from canter.ops.gradient import FLAT_WEIGHTS, Optimizer


def descend(optimizer, steps=1, gradient=(3.0, -4.0), padding=0):
    model = {"w": jnp.ones(2), "idle": jnp.zeros(padding), "count": jnp.arange(2)}
    state = optimizer.init(model)
    for step in range(steps):
        model, state, _ = optimizer.step(
            lambda m: (m["w"] @ jnp.array(gradient), {}),
            model,
            state,
            canter.Clock(1.0 * step, 2.0),
        )
    return model["w"] - 1


@pytest.mark.parametrize("padding", [0, FLAT_WEIGHTS])
@pytest.mark.parametrize(
    ("optimizer", "steps", "moved"),
    [
        (Optimizer("sgd", 0.1), 1, [-0.3, 0.4]),
        (Optimizer("sgd", canter.Linear(0.1, 0)), 2, [-0.45, 0.6]),
        (Optimizer("momentum", 0.1, momentum=0.5), 2, [-0.75, 1.0]),
        (Optimizer("adam", 0.1), 1, [-0.1, 0.1]),
        (Optimizer("adamw", 0.1, weight_decay=0.5), 1, [-0.15, 0.05]),
        (Optimizer("sgd", 0.1, weight_decay=1.0), 1, [-0.4, 0.3]),
        (Optimizer("sgd", 1.0, max_grad_norm=1.0), 1, [-0.6, 0.8]),
        (Optimizer("sgd", 1.0, max_grad_norm=9.0), 1, [-3, 4]),
        (Optimizer("sgd", 1.0, max_grad_value=3.5), 1, [-3, 3.5]),
        (Optimizer("sign_sgd", 0.1), 1, [-0.1, 0.1]),
        (Optimizer(optax.sign_sgd, canter.Linear(0.1, 0)), 2, [-0.15, 0.15]),
        (Optimizer(optax.sgd(0.5), 0.1), 1, [-1.5, 2]),
    ],
)
def test_steps_worked_by_hand(optimizer, steps, moved, padding):
    np.testing.assert_allclose(descend(optimizer, steps, padding=padding), moved, rtol=1e-4)


@pytest.mark.parametrize("name", ["adamm", "chain"])
def test_an_unknown_optimizer_is_refused(name):
    with pytest.raises(canter.SettingError, match="Unknown optimizer"):
        descend(Optimizer(name, 0.1))
