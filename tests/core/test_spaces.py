import json

import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Text, Tuple
from hypothesis import given
from hypothesis import strategies as st

import canter
from canter.core.actions import Action, Actions
from canter.core.observations import BadValue, Observations
from canter.core.spaces import space_from_json, space_to_json, unbatch

shapes = st.sampled_from([(), (1,), (3,), (2, 2)])


@st.composite
def boxes(draw):
    dtype = draw(
        st.sampled_from([np.float16, np.float32, np.float64, np.uint8, np.int32, np.int64])
    )
    low = draw(st.integers(0 if dtype is np.uint8 else -100, 100))
    high = low + draw(st.integers(0, 155))
    if np.dtype(dtype).kind == "f":
        low, high = draw(st.sampled_from([low, -np.inf])), draw(st.sampled_from([high, np.inf]))
    return Box(low, high, draw(shapes), dtype)


simple = st.one_of(
    boxes(),
    st.builds(Discrete, st.integers(1, 5), start=st.sampled_from([0, -3, 7, 10**12])),
    st.just(MultiDiscrete([[2, 3], [4, 5]], start=[[0, -1], [5, 2]])),
    st.just(MultiDiscrete([200, 3], np.uint8, start=[50, 1])),
    st.just(Box(0, 1, (2,), bool)),
    st.sampled_from([MultiBinary(3), MultiBinary([2, 2])]),
)
spaces = st.recursive(
    simple,
    lambda inner: st.lists(inner, min_size=1, max_size=3).flatmap(
        lambda parts: st.sampled_from([Tuple(parts), Dict(list(zip("zay", parts, strict=False)))])
    ),
    max_leaves=4,
)


@given(spaces)
def test_spaces_survive_json(space):
    assert space_from_json(json.loads(json.dumps(space_to_json(space), allow_nan=False))) == space


@given(spaces, st.floats(-3, 3), st.booleans())
def test_any_action_decodes_into_its_space(space, number, last):
    actions = Actions(space)
    discrete = (np.array([actions.sizes], np.int32) - 1) * last
    action = Action(discrete, np.full((1, actions.dimensions), number, np.float32))
    assert space.contains(unbatch(space, actions.decode(action))[0])


@given(spaces)
def test_single_and_listed_observations_encode_alike(space):
    codec = Observations(space)
    space.seed(0)
    raws = [space.sample() for _ in range(3)]
    batch = codec.encode_each(raws)
    assert codec.rows(raws[1]) is None
    for field in codec.fields:
        assert batch[field.name].shape == (3, *field.shape)
        np.testing.assert_array_equal(
            codec.encode(raws[1], None)[field.name][0], batch[field.name][1]
        )


def test_bounded_actions_span_their_range_in_numpy_and_jax():
    actions = Actions(Box(10, 20, (3,)))
    action = Action(np.zeros(0, np.int32), np.array([-1, 0, 1], np.float32))
    np.testing.assert_array_equal(actions.decode(action), [10, 15, 20])
    np.testing.assert_array_equal(actions.decode(action, jnp), [10, 15, 20])


def test_whole_numbers_get_equal_shares():
    grid = np.linspace(-1, 1, 3001, dtype=np.float32)[:, None]
    values = Actions(Box(4, 6, (1,), np.int32)).decode(Action(np.zeros((3001, 0)), grid))
    np.testing.assert_allclose(np.bincount(values.ravel())[4:], 1000, atol=2)


@pytest.mark.parametrize(
    ("space", "value", "message"),
    [
        (Box(0, 255, (1,), np.uint8), np.array([0.7], np.float32), r"0\.7.*float32.*uint8"),
        (Box(0, 255, (1,), np.uint8), np.array([300]), "300"),
        (Box(0, 1, (2,)), np.zeros(3), r"shape \(3,\)"),
        (Box(0, 1, (1,)), np.array([np.inf]), "inf"),
        (Box(0, 1, (1,)), ["a"], "dtype"),
        (Discrete(3, start=1), 0, "holds 0"),
        (Dict(a=Discrete(2)), {"b": 0}, "no part 'a'"),
    ],
)
def test_a_value_outside_its_space_is_named(space, value, message):
    with pytest.raises(BadValue, match=message):
        Observations(space).encode(value, None)


def test_an_unusable_space_or_mask_is_refused():
    with pytest.raises(canter.SettingError, match="cannot use the space Text"):
        canter.Spec(Text(4), Discrete(2))
    with pytest.raises(canter.SettingError, match=r"3 entries.*has 4"):
        canter.Spec(Dict(action_mask=MultiBinary(3)), Discrete(4))
