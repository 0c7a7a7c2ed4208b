"""`Items` in the place of a tree, items as files, and what a run knows of itself."""

import json

import numpy as np
import orbax.checkpoint as ocp
import pytest

import ckptfs
from ckptfs import AsTree, Files, Items, PerProcess
from tests.support.backends import FiveMethods, Gated


@pytest.fixture(params=["local", "five methods"])
def root(request, tmp_path):
    return ckptfs.locate(tmp_path / "run") if request.param == "local" else FiveMethods() / "run"


def test_items_take_the_place_of_a_tree(root):
    items = {"a": AsTree({"n": 1}), "b": {"n": 1}, "c": PerProcess(Files({"x/y": b"1"}))}
    with ckptfs.CheckpointManager(root) as run:
        run.save(0, Items(items, handlers={"c": "my.Handler"}), metrics={"loss": 1})
    ckptfs.save(root / "1", Items({**items, "metrics": [2]}, handlers={"c": "my.Handler"}))
    for step in (root / "0", root / "1"):
        assert sorted(ckptfs.open(step).items) == ["a", "b", "c", "metrics"]
        assert (step / "a/_METADATA").exists() and not (step / "b/_METADATA").exists()
        assert ckptfs.load(step) == ckptfs.load(step, item="b") == {"n": 1}
        assert dict(ckptfs.load(step, item="c")) == {"x/y": b"1"}
        recorded = json.loads((step / "_CHECKPOINT_METADATA").read_text())["item_handlers"]
        assert recorded["c"] == "my.Handler" and ckptfs.verify(step).ok
    assert [run.metrics(0), run.metrics(1)] == [{"loss": 1}, [2]]


def test_steps_with_no_tree_are_copied_and_expire(root):
    with ckptfs.CheckpointManager(root, keep_last=1) as run:
        for step in range(3):
            run.save(step, Items({"config": {"step": step}}))
    assert run.steps() == [2]
    ckptfs.copy(run.location(2), root.parent / "copy")
    assert ckptfs.load(root.parent / "copy") == {"step": 2}


def test_files_named_as_grain_names_them_are_a_state(root):
    ckptfs.save(root, Items({"data": PerProcess(Files({"process_0-of-1.json": b"[7]"}))}))
    assert ckptfs.load(root, item="data", process="all") == [[7]]
    assert dict(ckptfs.load(root, Files, item="data")) == {"process_0-of-1.json": b"[7]"}


def test_bad_items_are_refused(root):
    for make in (
        lambda: Items({}),
        lambda: Items({"a": 1}, handlers={"b": "x"}),
        lambda: Items({"a": 1, "A": 2}),
        lambda: Items({"../a": 1}),
        lambda: Items({"metrics": np.ones(2)}),
    ):
        with pytest.raises(ckptfs.InvalidArgumentError):
            ckptfs.save(root, make())
    ckptfs.save(root, Items({"a": np.ones(2)}))
    with pytest.raises(ckptfs.InvalidArgumentError, match="pytree"):
        ckptfs.load(root, Files, item="a")


def test_the_folder_of_an_orbax_handler_loads_as_files(tmp_path):
    with ocp.Checkpointer(ocp.CompositeCheckpointHandler()) as checkpointer:
        checkpointer.save(tmp_path / "a", ocp.args.Composite(odd=ocp.args.JsonSave(1)))
    (tmp_path / "a/odd/deep").mkdir()
    (tmp_path / "a/odd/metadata").rename(tmp_path / "a/odd/deep/file")
    assert dict(ckptfs.load(tmp_path / "a", Files, item="odd")) == {"deep/file": b"1"}


def test_the_save_in_flight_counts_on_request():
    storage = Gated(FiveMethods())
    with ckptfs.CheckpointManager(storage / "run") as run:
        run.save(3, {"w": np.ones(2)})
        seen = run.steps(), run.steps(in_flight=True), run.saving
        storage.gate.set()
    assert seen == ([], [3], 3) and run.saving is None


def test_a_run_shares_its_metadata_with_orbax(tmp_path):
    ocp.CheckpointManager(tmp_path, metadata={"by": "orbax"}).close()
    run = ckptfs.CheckpointManager(tmp_path)
    assert run.metadata() == {"by": "orbax"}
    run.set_metadata({"by": "us"})
    assert ocp.CheckpointManager(tmp_path).metadata().custom_metadata == {"by": "us"}
    assert ckptfs.CheckpointManager(tmp_path / "none").metadata() is None
    (tmp_path / "metadata/_ROOT_METADATA").write_text("{")
    with pytest.raises(ckptfs.CorruptCheckpointError):
        run.metadata()


def test_a_step_has_no_item_at_its_top(tmp_path):
    with pytest.raises(ckptfs.InvalidArgumentError, match="at_top"):
        ckptfs.CheckpointManager(tmp_path).save(0, ckptfs.Items({"a": {"b": 1}}, at_top=True))
