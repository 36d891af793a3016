"""The layers' kernels give the plain path's values and derivatives."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from rollwright import kernels
from rollwright.kernels import library
from rollwright.kernels.layers import ACTIVATIONS, convolution_stack, dense_stack, unroll
from rollwright.networks import MLP, Dense, Initializer

EDGES = [1, 2, 3, 5, 8, 15, 16, 17, 33, 63, 64, 65, 129, 140]  # of vectors, tiles and panels


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def layers(*widths):
    pairs = itertools.pairwise(widths)
    return [each for i, o in pairs for each in (normal(i, o) / np.float32(i**0.5), normal(o))]


def pulled_back(function, operands, moving):
    """The result, and the gradients of the operands at these places."""

    def of_moving(*points):
        given = dict(zip(moving, points, strict=True))
        return function(*(given.get(index, each) for index, each in enumerate(operands)))

    result, pull_back = jax.vjp(of_moving, *(operands[index] for index in moving))
    return result, *pull_back(normal(*result.shape))


def assert_close(found, wanted):
    for ours, theirs in zip(jax.tree.leaves(found), jax.tree.leaves(wanted), strict=True):
        scale = np.abs(np.nan_to_num(theirs)).max()
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=2e-5 * scale + 1e-7)


def assert_like_plain(kernel, operands, moving, **parameters):
    @jax.jit
    def both(operands):
        native, plain = (functools.partial(f, **parameters) for f in (kernel, kernel.function))
        found = native(*operands), *pulled_back(native, operands, moving)
        return found, pulled_back(plain, operands, moving)

    (unsaved, *found), wanted = both(operands)
    np.testing.assert_array_equal(unsaved, found[0])
    assert_close(found, wanted)
    return found


def test_the_library_is_built_and_a_cpu_uses_it():
    network = MLP(3, (8, 8), 2, "tanh", Initializer.from_key(jax.random.key(0)))
    gradient = jax.jit(jax.grad(lambda network: network(normal(5, 3)).sum()))
    native, traced = gradient.lower(network).as_text(), gradient.trace(network)
    with kernels.plain():
        plain = gradient.lower(network).as_text()
    assert native.count("@rw_dense_stack") == 2
    assert "dot_general" not in native
    for other in (plain, traced.lower(lowering_platforms=("cuda",)).as_text()):
        assert "rw_" not in other
        assert "dot_general" in other


def test_every_shape_of_tile_gives_numpys_product():
    counts = [*range(1, 15), 133]
    shapes = [(counts[i % 15], EDGES[i * 5 % 14], EDGES[i // 5]) for i in range(70)]
    shapes += [(rows, 7, width) for rows in range(1, 7) for width in (9, 20, 40, 60)]
    cases = [(normal(rows, inputs), *layers(inputs, outputs)) for rows, inputs, outputs in shapes]
    linear = functools.partial(dense_stack, activations=(None,))
    results = jax.jit(lambda cases: [pulled_back(linear, each, (0, 1, 2)) for each in cases])(cases)
    for (x, weight, bias), found in zip(cases, results, strict=True):
        after = normal(len(x), len(bias)).astype(float)
        wanted = x.astype(float) @ weight + bias, after @ weight.T, x.T @ after, after.sum(0)
        assert_close(found, wanted)


@settings(max_examples=10)
@given(
    rows=st.sampled_from([1, 7, 64, 133, 270]),
    stack=st.lists(
        st.tuples(st.sampled_from(EDGES), st.sampled_from(ACTIVATIONS)), min_size=2, max_size=4
    ),
    poison=st.sampled_from([None, 0, 1]),
    only_inputs=st.booleans(),
)
@example(7, [(5, None), (17, "relu"), (3, "tanh")], 0, False)
def test_a_dense_stack_is_the_plain_one_even_with_nan(rows, stack, poison, only_inputs):
    widths, (_, *activations) = zip(*stack, strict=True)
    operands = [normal(rows, widths[0]), *layers(*widths)]
    if poison is not None:
        operands[poison][-1, -1] = np.nan
    moving = (0,) if only_inputs else range(len(operands))
    result, *_ = assert_like_plain(dense_stack, operands, moving, activations=tuple(activations))
    assert np.isnan(result[-1]).any() == (poison is not None)


def test_tanh_is_exact_to_a_few_units_in_the_last_place_everywhere():
    sizes = np.geomspace(1e-30, 1e30, 4001), np.linspace(0, 12, 4001), [np.inf, np.nan]
    x = np.concatenate([sign * np.array(each) for each in sizes for sign in (1, -1)]).astype(
        np.float32
    )
    one, zero = np.ones((1, 1), np.float32), np.zeros(1, np.float32)
    found = dense_stack(x[:, None], one, zero, activations=("tanh",))[:, 0]
    np.testing.assert_allclose(found, np.tanh(x.astype(float)), rtol=5e-7)
    assert np.nanmax(np.abs(found)) == 1


@pytest.mark.parametrize(
    ("shape", "dtype", "channels_first", "stack"),
    [
        ((9, 4, 37, 40), np.uint8, True, [(32, 8, 4), (64, 4, 2), (64, 3, 1)]),
        ((3, 11, 14, 3), np.float32, False, [(17, 3, 2), (2, 2, 1)]),
        ((1, 2, 7, 6), np.float32, True, [(5, 3, 3)]),
    ],
)
def test_a_convolution_stack_is_xlas(shape, dtype, channels_first, stack):
    images = np.random.default_rng(0).uniform(0, 255, shape).astype(dtype)
    channels, arrays = shape[1 if channels_first else 3], []
    for outputs, kernel, _ in stack:
        arrays += layers(kernel**2 * channels, channels := outputs)
    if len(images) == 3:
        images[1, 2, 2, 0] = np.nan
    operands = [images, np.float32(255), *arrays]
    moving = range(2 if dtype == np.uint8 else 0, len(operands))
    windows = tuple(each[1:] for each in stack)
    options = {"channels_first": channels_first, "windows": windows}
    result, *_ = assert_like_plain(convolution_stack, operands, moving, **options)
    assert np.isnan(result).any() == (len(images) == 3)


def sequences(gates, size, time, batch, ends=0.2):
    memory = normal(batch, 2 * size if gates == 4 else size)
    ended = np.random.default_rng(0).random((time, batch)) < ends
    return [layers(size, gates * size)[0], normal(time, batch, gates * size), memory, ended]


@pytest.mark.parametrize("gates", [4, 3], ids=["lstm", "gru"])
@pytest.mark.parametrize(
    ("size", "time", "batch", "ends"), [(37, 9, 3, 0.3), (3, 1, 1, 0), (16, 5, 2, 1)]
)
def test_a_recurrent_layer_is_the_plain_scan(gates, size, time, batch, ends):
    assert_like_plain(
        unroll, sequences(gates, size, time, batch, ends), (0, 1, 2) if size > 3 else (0,)
    )


def test_nan_lasts_until_its_episode_ends():
    operands = sequences(4, 5, 6, 2, ends=0)
    operands[1][1, 0], operands[3][3, 0] = np.nan, True
    spoilt = np.isnan(unroll(*operands)).any(-1)
    assert spoilt.T.tolist() == [[False, True, True, True, False, False], [False] * 6]


def transformed(network, x):
    """All that users' losses do to networks."""

    def loss(network, x):
        return (network(x) ** 2).sum()

    def penalty(network):  # on the gradient, as in Lipschitz critics
        return (jax.grad(loss, 1)(network, x) ** 2).sum()

    ensemble = jax.tree.map(lambda array: jnp.stack([array, -2 * array]), network)
    of_each, by_row = jax.vmap(loss, (0, None)), jax.vmap(loss, (None, 1))
    return {
        "jvp": jax.jvp(loss, (network, x), (network, x)),
        "hessian × vector": jax.jvp(jax.grad(lambda each: loss(each, x)), (network,), (network,)),
        "gradient of a gradient": jax.grad(penalty)(network),
        "per-sample gradients": jax.vmap(jax.grad(loss), (None, 0))(network, x),
        "gradient through vmap": jax.grad(lambda each: by_row(each, x[None]).sum())(network),
        "ensemble": jax.value_and_grad(lambda each: of_each(each, x).sum())(ensemble),
        "rows of an ensemble": jax.vmap(lambda row: of_each(ensemble, row))(x),
        "jacobian": jax.jacrev(network)(x[0]),
        "checkpoint": jax.grad(jax.checkpoint(loss))(network, x),
    }


def test_vmap_forward_mode_and_second_derivatives_are_the_plain_paths():
    network, x = MLP(3, (5,), 2, "tanh", Initializer.from_key(jax.random.key(0))), normal(4, 3)
    found = jax.jit(transformed)(network, x)
    with kernels.plain():
        assert_close(found, jax.jit(transformed)(network, x))


def test_so_are_they_for_convolutions_and_sequences():
    _, *others = sequences(3, 4, 3, 2)
    images, (weight, bias) = normal(2, 5, 5, 1), layers(4, 12)

    def derivatives(convolve, recur):
        def loss(weight):
            options = {"channels_first": False, "windows": ((2, 1),)}
            features = convolve(images, np.float32(1), weight, bias, **options)
            return (features**2).mean() + (recur(weight, *others) ** 2).sum()

        return jax.vmap(lambda each: jax.jvp(jax.grad(loss), (each,), (weight,)))(
            jnp.stack([weight, -weight])
        )

    found = jax.jit(lambda: derivatives(convolution_stack, unroll))()
    assert_close(found, jax.jit(lambda: derivatives(convolution_stack.function, unroll.function))())


def test_no_bit_depends_on_the_count_of_threads_or_on_the_other_rows():
    dense = functools.partial(dense_stack, activations=("tanh", None))
    convolve = functools.partial(convolution_stack, channels_first=True, windows=((4, 2), (3, 1)))
    arrays = normal(300, 130), *layers(130, 140, 3)
    images = normal(20, 2, 24, 24), np.float32(1), *layers(32, 16), *layers(144, 16)

    @jax.jit
    def everything(arrays, images, steps):
        return (
            pulled_back(dense, arrays, range(5)),
            pulled_back(convolve, images, range(2, 6)),
            pulled_back(unroll, steps, (0, 1, 2)),
            dense(arrays[0][150:151], *arrays[1:]),
        )

    results = []
    try:
        for count in (1, 2, 5):
            library.load().rw_use_threads(count)
            results.append(jax.device_get(everything(arrays, images, sequences(4, 200, 4, 3))))
    finally:
        library.load().rw_use_threads(library.threads())
    for other in results[1:]:
        jax.tree.map(np.testing.assert_array_equal, other, results[0])
    np.testing.assert_array_equal(results[0][3], results[0][0][0][150:151])


class Doubled(Dense):
    def __call__(self, inputs):
        return 2 * super().__call__(inputs)


def test_a_layer_of_your_own_and_other_types_keep_their_meaning():
    network = MLP(3, (5,), 2, "relu", Initializer.from_key(jax.random.key(0)))
    first, last, x = network.hidden.layers[0], network.output, normal(4, 3)
    wanted = np.maximum(x @ first.weight + first.bias, 0) @ last.weight + last.bias
    vars(network)["output"] = Doubled(last.weight, last.bias)
    assert_close(jax.jit(lambda x: network(x))(x), 2 * wanted)  # noqa: PLW0108
    halved = jax.tree.map(lambda array: jnp.asarray(array, jnp.bfloat16), (network, x))
    assert jax.eval_shape(lambda network, x: network(x), *halved).dtype == jnp.bfloat16
    assert jax.eval_shape(network, x[:0]).shape == (0, 2)
    with pytest.raises(TypeError, match=r"shapes \(3, 5\), \(5,\) cannot take inputs of size 4"):
        network(normal(2, 4))
