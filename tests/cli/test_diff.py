import jax.numpy as jnp
import numpy as np
import pytest

import ckptfs
from tests.support.trees import sharded


@pytest.fixture
def diff(cli, tmp_path):
    """Each difference between two trees, by leaf, as (kind, differing, largest error)."""

    def compare(a, b, *options, code=1):
        ckptfs.save(tmp_path / "a", a)
        ckptfs.save(tmp_path / "b", b)
        report = cli("diff", tmp_path / "a", tmp_path / "b", "--json", *options, code=code).json
        assert report["equal"] == (code == 0)
        return {
            "/".join(map(str, each["path"])): (each["kind"], each["differing"], each["max_error"])
            for each in report["differences"]
        }

    return compare


def test_the_table(cli, run):
    assert cli("diff", run / "9", run / "10", code=1).lines == [
        "LEAF DIFFERENCE A B DIFFERING MAX ERROR",
        "params/w values float32[8, 4] float32[8, 4] 31 31",
        "step values int 9 int 10 1 1",
        "2 of 3 differ",
    ]
    assert cli("diff", run / "9", run / "9") == ("no differences\n", "")


def test_nans_are_equal_and_sharding_is_no_difference(diff):
    values = np.array([[np.nan, np.inf], [0, 1]], np.float32)
    rest = {"nan": float("nan"), "empty": np.zeros(0), "none": None, "list": []}
    assert diff({"w": values, **rest}, {"w": sharded(values, (2,), "x"), **rest}, code=0) == {}


def test_structure(diff):
    x = np.zeros(2, np.float32)
    a = {"gone": {"w": x}, "shape": x, "dtype": x, "node": [x], "leaf": x, "long": [1, 2]}
    b = {"new": {}, "shape": x[:1], "dtype": x.astype(jnp.bfloat16) + 1, "node": (x,)}
    assert diff(a, b | {"leaf": 0.0, "long": [1]}) == {
        "gone/w": ("only in A", None, None),
        "long/1": ("only in A", None, None),
        "new": ("only in B", None, None),
        "shape": ("shape", None, None),
        "dtype": ("dtype", 2, 1),
        "node": ("type", None, None),
        "leaf": ("type", None, None),
    }


def test_the_largest_error_is_exact(diff):
    pairs = {
        "int": (np.array([-(2**63), 5]), np.array([2**63 - 1, 5])),
        "uint": (np.array([2**64 - 2], np.uint64), np.array([2**64 - 1], np.uint64)),
        "mixed": (np.array([2**62 + 1], np.uint64), np.array([2**62])),
        "bool": (np.array([True, False]), np.array([False, False])),
        "nan": (np.array([np.nan, 1]), np.array([1.0, 2])),
        "complex": (np.array([3 + 4j]), np.array([0j])),
        "float": (0.5, 0.25),
        "text": ("a", "b"),
    }
    assert diff(*({name: pair[side] for name, pair in pairs.items()} for side in (0, 1))) == {
        "int": ("values", 1, 2**64 - 1),
        "uint": ("values", 1, 1),
        "mixed": ("dtype", 1, 1),
        "bool": ("values", 1, 1),
        "nan": ("values", 2, "inf"),
        "complex": ("values", 1, 5),
        "float": ("values", 1, 0.25),
        "text": ("values", 1, None),
    }


def test_unlike_chunks_in_a_small_budget(diff):
    a = np.arange(96 * 80, dtype=np.float32).reshape(96, 80)
    b = a.copy()
    b[0, 0], b[50, 41], b[-1, -1] = 1, b[50, 41] - 7, b[-1, -1] + 2
    trees = [sharded(a, (8,), "x")], [sharded(b, (4,), None, "x")]
    assert diff(*trees, "--memory-budget", "9k") == {"0": ("values", 3, 7)}


def test_steps_compare_by_item_and_with_a_single_tree_by_their_main_one(cli, tmp_path):
    tree = {"w": np.arange(3)}
    ckptfs.save(tmp_path / "alone", tree)
    with ckptfs.CheckpointManager(tmp_path) as manager:
        manager.save(1, tree)
        manager.save(2, tree, items={"data": {"epoch": 3}})
    assert cli("diff", tmp_path / "1", tmp_path / "2", code=1).lines[1:] == [
        "data/epoch only in B - int 3",
        "1 of 2 differ",
    ]
    assert cli("diff", tmp_path / "1", tmp_path / "2", "--item", "default").err == ""
    assert cli("diff", tmp_path / "1", tmp_path / "alone").err == ""
    assert "only the item 'default'" in cli("diff", tmp_path / "alone", tmp_path / "2").err


def test_an_orbax_checkpoint_equals_itself_saved_again(cli, corpus, tmp_path):
    source = corpus / "dtypes_zarr2" / "ckpt"
    ckptfs.save(tmp_path / "a", ckptfs.load(source, as_numpy=True))
    assert cli("diff", source, tmp_path / "a").out == "no differences\n"


def test_a_list_is_compared_with_the_dict_that_flax_makes_of_it(diff):
    found = diff({"h": [np.ones(2), np.ones(2)]}, {"h": {"0": np.ones(2), "1": np.zeros(2)}})
    assert found == {"h": ("type", None, None), "h/1": ("values", 2, 1)}
