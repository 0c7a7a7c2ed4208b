"""What a load shares between leaves, to go through many quickly, mixes none of them up."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import ckptfs
from tests.support.trees import assert_same, sharded

SIZES = [3, 9000, 9001, 0, 1, 8188, 8189, 70_000, 5, 5, 20_000]
MIXED = {
    f"w{n:02}": np.random.default_rng(n).integers(256, size=size, dtype="u1")
    for n, size in enumerate(SIZES)
}


@pytest.mark.parametrize("compression", [None, "zstd"])
def test_small_and_large_chunks_and_gaps_in_one_request(tmp_path, compression):
    tree = {f"{copy}{name}": array + copy for copy in range(12) for name, array in MIXED.items()}
    ckptfs.save(tmp_path / "a", tree, compression=compression)
    assert_same(ckptfs.load(tmp_path / "a"), tree)
    scattered = dict(sorted(tree.items())[::3])  # So many that the gaps are read through.
    assert_same(ckptfs.load(tmp_path / "a", scattered, partial=True), scattered)


@pytest.mark.parametrize("name", ["w00", "w02", "w05", "w06", "w09", "w10"])
@pytest.mark.parametrize("in_checksum", [False, True])
def test_damage_among_them_is_laid_on_the_right_leaf(tmp_path, name, in_checksum):
    ckptfs.save(tmp_path / "a", MIXED)
    (file,) = (tmp_path / "a").rglob("*.data")
    data = bytearray(file.read_bytes())
    data[data.index(MIXED[name].tobytes()) + MIXED[name].size * in_checksum] ^= 1
    file.write_bytes(data)
    with pytest.raises(ckptfs.CorruptCheckpointError, match=f"'{name}'.*checksum"):
        ckptfs.load(tmp_path / "a")


def test_alike_leaves_each_follow_their_own_target(tmp_path):
    values = np.arange(16, dtype="f4").reshape(8, 2)
    rows, columns = sharded(values, (8,), "x").sharding, sharded(values, (2,), None, "x").sharding
    wishes = [{}, {"sharding": rows}, {"sharding": columns}, {"sharding": rows, "weak_type": True}]
    target = [jax.ShapeDtypeStruct((8, 2), d, **wish) for d in ("f4", "f2") for wish in wishes] * 2
    saved = [jnp.array(values + n) for n in range(len(target))]
    ckptfs.save(tmp_path / "a", saved)
    for array, like, old in zip(ckptfs.load(tmp_path / "a", target), target, saved, strict=True):
        assert (array.dtype, array.weak_type) == (like.dtype, like.weak_type)
        assert array.sharding == (like.sharding or old.sharding)
        assert np.array_equal(array, old)
