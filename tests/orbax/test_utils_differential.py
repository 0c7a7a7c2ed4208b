"""Seeded comparison with each function that Orbax 0.12.13 still has."""

import collections
import os
import random

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from etils import epath

import ckptfs
from tests.support.trees import sharded

REFUSED = object()
Pair = collections.namedtuple("Pair", "left right")


def plain(result):
    if isinstance(result, os.PathLike):
        return os.fspath(result)
    return [*map(plain, result)] if type(result) is list else result


def agree(name, /, *arguments, finish=lambda result: result, refusal=False, **options):
    """Both give the same result. With `refusal` both must refuse, and without it neither may."""
    outcomes = []
    for module in (ckptfs.utils, ocp.utils):
        function = getattr(module, name)
        try:
            outcomes.append(finish(plain(function(*arguments, **options))))
        except (ValueError, KeyError, TypeError, IndexError, AssertionError):
            outcomes.append(REFUSED)
    assert repr(outcomes[0]) == repr(outcomes[1]), (name, arguments, options)
    assert refusal == (outcomes[0] is REFUSED), (name, arguments, options)
    return outcomes[0]


def random_tree(generator, depth):
    children = [random_tree(generator, depth - 1) for _ in range(3 if depth else 0)]
    if not children or generator.random() < 0.2:
        return generator.choice([1, 2.5, "text", generator.randrange(99), 7, 8, None, {}, []])
    children = children[: generator.randint(1, 3)]
    keys = generator.choice([["a", "b", "c"], [0, 1, 5], ["w", "w_1", "z"]])
    shapes = [children, tuple(children), dict(zip(keys, children, strict=False))]
    return generator.choice([*shapes, Pair(children[0], children[-1])])


@pytest.mark.parametrize("keep_empty_nodes", [False, True])
def test_tree_helpers(keep_empty_nodes):
    generator, options = random.Random(0), {"keep_empty_nodes": keep_empty_nodes}
    compared = 0
    for _ in range(300):
        tree = {"root": random_tree(generator, 3)}
        agree("is_empty_or_leaf", tree["root"])
        for path, _ in jax.tree.leaves_with_path(tree):
            agree("get_key_name", path[-1])
        for sep in (None, "/"):
            flat = agree("to_flat_dict", tree, sep, **options)
            agree("from_flat_dict", flat, sep=sep)
            agree("from_flat_dict", flat, tree, sep)
        try:
            serialized = ocp.utils.serialize_tree(tree, **options)
        except AssertionError:
            continue  # It cannot skip an empty node that comes early in a list. Ours can.
        except ValueError:
            agree("serialize_tree", tree, refusal=True, **options)
            continue
        assert ckptfs.utils.serialize_tree(tree, **options) == serialized
        compared += agree("deserialize_tree", serialized, tree, **options) == tree
    assert compared > 100


def test_value_helpers():
    values = [
        1,
        0.5,
        True,
        1j,
        "a",
        b"a",
        None,
        np.float32(1),
        np.bool_(1),
        np.ones(()),
        jnp.ones(()),
    ]
    for value in [*values, "PLACEHOLDER://a.b", "AGGREGATED://a", "PLACEHOLDER:/a"]:
        agree("is_scalar", value)
        is_placeholder = agree("leaf_is_placeholder", value)
        agree("name_from_leaf_placeholder", value, refusal=not is_placeholder)
    assert agree("leaf_placeholder", "a.b") == "PLACEHOLDER://a.b"
    for path in ("gs://bucket/a", "/gs/a", "a"):
        agree("is_gcs_path", epath.Path(path))
    replicated = sharded(np.arange(4), (8,))
    agree("fully_replicated_host_local_array_to_global_array", replicated, finish=np.asarray)


def test_saved_durations():
    events = []

    def listen(event, seconds, **_):
        events.append((event, seconds))

    jax.monitoring.register_event_duration_secs_listener(listen)
    for start in (10.0, 25.0):
        agree("record_saved_duration", start)
    jax.monitoring.unregister_event_duration_listener(listen)
    assert len(events) == 4 and events[2] == events[3]


def test_step_names(tmp_path):
    generator = random.Random(0)
    for _ in range(200):
        step = generator.choice([0, 7, 120, 10**9])
        options = {
            "name": generator.choice([None, "params"]),
            "step_prefix": generator.choice([None, "ckpt", "my_run"]),
            "step_format_fixed_length": generator.choice([None, 2, 12]),
            "override_directory": generator.choice([None, None, tmp_path / "other"]),
        }
        path = agree("get_save_directory", step, tmp_path, **options)
        suffix = generator.choice(["", ".orbax-checkpoint-tmp", ".orbax-checkpoint-tmp-1712"])
        is_step = not (options["name"] or options["override_directory"])
        agree("step_from_checkpoint_name", os.path.basename(path) + suffix, refusal=not is_step)


@pytest.mark.parametrize("seed", range(5))
def test_listings(seed, tmp_path):
    generator, root = random.Random(seed), epath.Path(tmp_path)
    for step in generator.sample(range(200), seed * 2):
        path = root / f"{generator.choice(['', 'ckpt_'])}{step}"
        ckptfs.save(path, {"a": {"b": np.ones(1)}})
        if generator.random() < 0.4:
            path = path.rename(f"{path}.orbax-checkpoint-tmp")
        agree("is_checkpoint_finalized", path)
        agree("is_tmp_checkpoint", path)
    agree("checkpoint_steps_paths", root, finish=sorted)
    # Orbax's now gives objects, where its documentation has names.
    theirs = sorted(path.get().name for path in ocp.utils.tmp_checkpoints(root))
    assert ckptfs.utils.tmp_checkpoints(root) == theirs
    steps = agree("checkpoint_steps", root, finish=sorted)
    assert agree("any_checkpoint_step", root, finish=steps.count) == bool(steps)


def test_pytree_structure(tmp_path):
    for name in ("a.b", "a.c.0", "d"):
        (tmp_path / name).mkdir()
    tree = agree("pytree_structure", epath.Path(tmp_path), finish=jax.tree.leaves_with_path)
    assert len(tree) == 3
