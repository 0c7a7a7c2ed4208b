"""Iterators, values of each process, and files, as items of a step."""

import json
import random

import grain
import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest

import ckptfs
from ckptfs import CheckpointManager, Files, PerProcess
from tests.support.backends import FiveMethods, files, put
from tests.support.trees import assert_same, version, which_version

TOKENIZER = {"vocab.txt": b"a\nb\n", "sub/merges.bin": b"\0\xff", "empty": b""}


class Stateful:
    def __init__(self, state):
        self.state = state

    def get_state(self):
        return self.state

    def set_state(self, state):
        self.state = state


def dataset():
    return iter(grain.MapDataset.range(100).shuffle(seed=1).to_iter_dataset())


def loader():
    sampler = grain.samplers.IndexSampler(100, grain.sharding.NoSharding(), True, 1, seed=1)
    return iter(
        grain.DataLoader(data_source=grain.sources.RangeDataSource(0, 100, 1), sampler=sampler)
    )


@pytest.mark.parametrize("make", [dataset, loader])
def test_grains_position_moves_between_orbax_and_ckptfs(tmp_path, make):
    expected = list(make())
    data = make()
    seen = [next(data) for _ in range(3)]
    with CheckpointManager(tmp_path, state_name="state") as run:
        run.save(0, version(2), items={"data": data})
        next(data)  # The state was taken before `save` returned.
    with ocp.CheckpointManager(tmp_path) as run:
        wanted = ocp.args.Composite(data=grain.checkpoint.CheckpointRestore(make()))
        data = run.restore(0, args=wanted)["data"]
        seen += [next(data) for _ in range(3)]
        items = {"state": ocp.args.StandardSave(version(4))}
        run.save(1, args=ocp.args.Composite(data=grain.checkpoint.CheckpointSave(data), **items))
    ckptfs.copy(tmp_path / "1", (storage := FiveMethods()) / "1")
    start, state = CheckpointManager(storage).resume(version(0), items={"data": (data := make())})
    assert (start, which_version(state), seen + list(data)) == (2, 4, expected)


@pytest.mark.parametrize(
    "state",
    [{"position": 8}, b'{"a": 1}', b"\x80pickle", random.Random(1).getstate(), {"a": np.arange(3)}],
    ids=["json", "bytes of json", "bytes", "tuples", "arrays"],
)
def test_any_state_comes_back_as_it_was_given(state):
    with CheckpointManager(FiveMethods()) as run:
        run.save(0, 0, items={"data": Stateful(state)})
        fresh = Stateful(b"" if isinstance(state, bytes) else None)
        run.resume(0, items={"data": fresh})
    assert_same(fresh.state, state)


def test_all_kinds_are_loaded_copied_and_verified(root, tmp_path):
    key = jax.random.key(3)
    for name, data in TOKENIZER.items():
        put(ckptfs.locate(tmp_path / "tokenizer" / name), data)
    items = {"rng": PerProcess(key), "n": PerProcess(7), "words": Files(tmp_path / "tokenizer")}
    with CheckpointManager(root / "a") as run:
        run.save(0, version(1), items={"words": Files({"stale": b""})})
        run.save(0, version(1), items=items, overwrite=True)
    ckptfs.copy(root / "a", root / "b")
    run = CheckpointManager(root / "b")
    words = run.load(item="words")
    assert type(words) is Files and dict(words) == TOKENIZER
    assert files(root / "b/0/words").items() >= TOKENIZER.items()
    assert not (root / "a/0/words/stale").exists()
    assert run.load(item="rng") == run.load(item="rng", process=0) == key
    assert run.load(item="n", process="all") == [7] == [ckptfs.load(root / "b/0/n")]
    assert sorted(ckptfs.open(root / "b/0").items) == ["default", "n", "rng", "words"]
    assert which_version(ckptfs.load(root / "b/0")) == 1 and ckptfs.verify(root / "b/0").ok
    holder = PerProcess(jax.random.key(0))
    run.resume(None, items={"rng": holder})
    assert holder.value == key


def test_items_are_under_checksums_and_come_from_the_step_fallen_back_to():
    storage, data = FiveMethods(), Stateful(None)
    with CheckpointManager(storage) as run:
        for step in (1, 2):
            run.save(step, version(step), items={"data": Stateful({"position": 1000 + step})})
    for name, stored in files(storage / "2").items():
        put(storage / "2" / name, stored.replace(b"1002}", b"1003}"))
    assert not ckptfs.verify(storage / "2").ok
    with pytest.raises(ckptfs.CorruptCheckpointError):
        run.resume(None, items={"data": data})
    assert data.state is None
    with pytest.warns(UserWarning, match="damaged step 2"):
        assert run.resume(None, items={"data": data}, fallback=True)[0] == 2
    assert data.state == {"position": 1001}


def test_another_count_of_processes_points_to_all(tmp_path):
    with ocp.CheckpointManager(tmp_path) as run:
        items = {"default": ocp.args.StandardSave(version(2)), "data": ocp.args.JsonSave({})}
        run.save(1, args=ocp.args.Composite(**items))
    (tmp_path / "1/data/metadata").unlink()
    for index in range(2):
        (tmp_path / f"1/data/process_{index}-of-2.json").write_text(json.dumps(index))
    run = CheckpointManager(tmp_path)
    with pytest.raises(ckptfs.TreeMismatchError, match=r'2 processes.*process="all"'):
        run.resume(None, items={"data": Stateful(None)})
    assert (run.load(item="data", process="all"), run.load(item="data", process=1)) == ([0, 1], 1)
    for options in ({"item": "data", "process": 2}, {"process": 0}):
        with pytest.raises(ckptfs.InvalidArgumentError, match="process"):
            run.load(**options)


@pytest.mark.parametrize("name", ["../a", "/a", "", "commit_success.txt", "a/LOCKED", "sub"])
def test_names_that_files_cannot_have(name):
    with pytest.raises(ckptfs.InvalidArgumentError, match="the file"):
        CheckpointManager(FiveMethods()).save(0, 0, items={"f": Files({**TOKENIZER, name: b""})})


def test_what_is_no_folder_of_files_or_no_iterator_is_refused(tmp_path):
    for given in (tmp_path / "absent", {"a": "text"}, 3):
        with pytest.raises(ckptfs.InvalidArgumentError, match="Files"):
            Files(given)
    with CheckpointManager(tmp_path) as run:
        run.save(0, 0)
        with pytest.raises(ckptfs.InvalidArgumentError, match="get_state"):
            run.resume(0, items={"config": {}})
        with pytest.raises(ckptfs.NotFoundError, match="no item 'data'"):
            run.resume(0, items={"data": Stateful(0)})


def test_a_pytree_node_with_get_state_is_a_tree(tmp_path):
    class Node(Stateful):
        pass

    jax.tree_util.register_pytree_node(Node, lambda n: ([n.state], None), lambda _, c: Node(*c))
    with CheckpointManager(tmp_path) as run:
        run.save(1, 0, items={"node": Node(np.ones(2))})
        assert run.load(1, Node(np.zeros(2)), item="node").state.tolist() == [1, 1]
