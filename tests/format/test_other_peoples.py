"""Orbax and T5X checkpoints as they are found in the wild: trimmed, wrapped, or half cloned."""

import json
import shutil

import flax.serialization
import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
import tensorstore
from flax import nnx

import ckptfs
from tests.support.backends import FiveMethods, upload
from tests.support.trees import assert_same

TREE = {"w": np.arange(32, dtype=np.float32), "step": 3}
KEY = jax.random.key(11)


def make_pointer(file):
    size = file.stat().st_size
    file.write_text(
        f"version https://git-lfs.github.com/spec/v1\noid sha256:{0:064}\nsize {size}\n"
    )


def edit_metadata(step, change):
    fields = json.loads((step / "_CHECKPOINT_METADATA").read_text())
    change(fields)
    (step / "_CHECKPOINT_METADATA").write_text(json.dumps(fields))


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    root, args = tmp_path_factory.mktemp("orbax"), ocp.args
    with ocp.CheckpointManager(root / "run") as run:
        for step in (1, 2):
            items = {"default": args.StandardSave(TREE), "extra": args.StandardSave(TREE)}
            run.save(step, args=args.Composite(**items, config=args.JsonSave({"a": 1})))
    with ocp.CheckpointManager(root / "wrapped") as run:
        items = {
            "table": args.ArraySave(np.arange(3)),
            "number": args.ArraySave(7),
            "key": args.JaxRandomKeySave(KEY),
            "raw_key": args.JaxRandomKeySave(jax.random.PRNGKey(2)),
            "state": args.NumpyRandomKeySave(np.random.RandomState(5).get_state()),
        }
        run.save(1, args=args.Composite(**items))
    with ocp.Checkpointer(ocp.PyTreeCheckpointHandler(use_ocdbt=False)) as checkpointer:
        checkpointer.save(root / "plain", TREE)
    with ocp.Checkpointer(ocp.ArrayCheckpointHandler("mine")) as checkpointer:
        checkpointer.save(root / "array", args=args.ArraySave(np.arange(3)))
    return root


@pytest.fixture
def theirs(saved, tmp_path):
    return shutil.copytree(saved, tmp_path / "theirs")


@pytest.mark.parametrize("left", [None, [], ["commit_success.txt"]])
@pytest.mark.parametrize("item", ["extra", "config"])
def test_a_removed_item_harms_no_other(theirs, tmp_path, item, left):
    step = theirs / "run/2"
    shutil.rmtree(step / item)
    if left is not None:
        (step / item).mkdir()
    for name in left or ():
        (step / item / name).write_text("done")
    assert_same(ckptfs.load(step), TREE)
    assert ckptfs.verify(step / "default").ok
    assert [problem.file for problem in ckptfs.verify(step).problems] == [item]
    with pytest.raises(ckptfs.CorruptCheckpointError, match=f"{item} is missing"):
        ckptfs.load(step, item=item)
    ckptfs.copy(step, tmp_path / "copy")
    assert_same(ckptfs.load(tmp_path / "copy"), TREE)


def test_a_handler_that_wrote_nothing_is_no_damage(theirs):
    step = theirs / "run/2"
    edit_metadata(step, lambda fields: fields["item_handlers"].update(notes="my.Handler"))
    assert ckptfs.verify(step).ok
    assert ckptfs.open(step).items == ("config", "default", "extra")


@pytest.mark.parametrize("lost", ["default", "default/_METADATA"])
@pytest.mark.parametrize("has_handlers", [True, False])
def test_no_other_item_stands_in_for_a_lost_one(theirs, lost, has_handlers):
    step = theirs / "run/2"
    if not has_handlers and lost != "default":
        edit_metadata(step, lambda fields: fields.pop("item_handlers"))
    shutil.rmtree(step / lost) if lost == "default" else (step / lost).unlink()
    with pytest.raises(ckptfs.CorruptCheckpointError, match=f"{lost} is missing"):
        ckptfs.load(step)
    assert not ckptfs.verify(step).ok
    assert_same(ckptfs.load(step, item="extra"), TREE)
    with ckptfs.CheckpointManager(theirs / "run") as run, pytest.warns(match="passing over"):
        assert run.resume(TREE, fallback=True)[0] == 2


@pytest.mark.parametrize(
    ("tree", "also_lost"),
    [("plain", None), ("plain", "handlers"), ("run/1/extra", None), ("run/1/extra", "step")],
)
def test_a_tree_that_lost_its_structure_is_damaged(theirs, tmp_path, tree, also_lost):
    where = theirs / tree
    (where / "_METADATA").unlink()
    if also_lost == "handlers":
        edit_metadata(where, lambda fields: fields.pop("item_handlers"))
    elif also_lost == "step":
        where = shutil.move(where, tmp_path / "alone")
    with pytest.raises(ckptfs.CorruptCheckpointError, match="_METADATA is missing"):
        ckptfs.load(where)
    assert not ckptfs.verify(where).ok


def check_wrapped(load):
    assert_same(load("table"), np.arange(3))
    assert load("number") == 7
    assert_same(load("key"), KEY)
    assert_same(load("raw_key"), jax.random.PRNGKey(2))
    generator = np.random.RandomState()
    generator.set_state(load("state"))
    assert generator.rand() == np.random.RandomState(5).rand()


def test_arrays_and_keys_load_as_they_were_saved(theirs, tmp_path):
    step = theirs / "wrapped/1"
    check_wrapped(lambda item: ckptfs.load(step, item=item))
    check_wrapped(lambda item: ckptfs.load(step / item))
    assert_same(ckptfs.load(step, jax.random.key(0), item="key"), KEY)
    assert_same(ckptfs.load(theirs / "array"), np.arange(3))
    assert ckptfs.verify(step).ok
    copy = FiveMethods() / "copy"
    for overwrite in (False, True):  # The second converts it.
        ckptfs.copy(step, copy, overwrite=overwrite)
        check_wrapped(lambda item: ckptfs.load(copy, item=item))


def test_arrays_and_keys_of_releases_that_recorded_less(theirs):
    step = theirs / "wrapped/1"
    edit_metadata(step, lambda fields: fields.pop("item_handlers"))
    for item in ("table", "number", "key/jax_random_key", "raw_key/jax_random_key"):
        (step / item / "_METADATA").unlink()
    check_wrapped(lambda item: ckptfs.load(step, item=item))


def test_damage_to_a_key_names_its_file(theirs):
    (theirs / "wrapped/1/key/jax_random_key/checkpoint/0").unlink()
    (problem,) = ckptfs.verify(theirs / "wrapped/1").problems
    assert problem.file == "key/jax_random_key/checkpoint/0"


def test_an_nnx_module_with_a_list(tmp_path):
    def model(seed):
        return nnx.Sequential(*(nnx.Linear(2, 2, rngs=nnx.Rngs(seed + n)) for n in range(2)))

    with ocp.PyTreeCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "a", model(1))
    assert_same(jax.tree.leaves(ckptfs.load(tmp_path / "a", model(7))), jax.tree.leaves(model(1)))
    kernel = ckptfs.load(tmp_path / "a")["layers"][1]["kernel"]["value"]
    assert_same(kernel, model(1).layers[1].kernel[...])


def write_t5x(step, values, **changes):
    metadata = {"shape": values.shape, "chunks": [2, 3], "compressor": {"id": "gzip", "level": 1}}
    spec = json.loads(
        json.dumps({"driver": "zarr", "dtype": values.dtype.name, "metadata": metadata})
    )
    store = {"driver": "file", "path": f"{step}/target.w/"}
    tensorstore.open({**spec, "kvstore": store}, create=True).result().write(values).result()
    leaf = {**spec, "kvstore": {"driver": "gfile", "path": "target.w/"}, **changes}
    index = {"version": 3, "optimizer": {"target": {"w": leaf}, "step": np.int32(4)}}
    (step / "checkpoint").write_bytes(flax.serialization.msgpack_serialize(index))
    return {"version": 3, "optimizer": {"target": {"w": values}, "step": np.int32(4)}}


@pytest.mark.parametrize("dtype", ["float64", "int32", jax.numpy.bfloat16])
@pytest.mark.parametrize(
    "place", [{}, {"kvstore": {"driver": "gcs", "bucket": "b"}, "path": "target.w"}]
)
def test_t5x(tmp_path, dtype, place):
    step = tmp_path / "checkpoint_4"
    expected = write_t5x(step, np.arange(15).reshape(5, 3).astype(dtype), **place)
    assert_same(ckptfs.load(upload(step, FiveMethods() / "a"), allow_unmarked=True), expected)
    with pytest.raises(ckptfs.NotACheckpointError, match=f"Did you mean {step}\\?"):
        ckptfs.load(step / "checkpoint")
    (step / "target.w/.zarray").unlink()
    assert_same(ckptfs.load(step), expected)
    (step / "target.w/1.0").unlink()
    assert [problem.file for problem in ckptfs.verify(step).problems] == ["target.w/1.0"]


@pytest.mark.parametrize(
    "path", ["../other/target.w", "{other}/target.w/", "file://{other}/target.w"]
)
def test_a_t5x_spec_never_leads_outside(tmp_path, path):
    write_t5x(tmp_path / "other", np.ones((5, 3)))
    store = {"driver": "file", "path": path.format(other=tmp_path / "other")}
    write_t5x(tmp_path / "step", np.ones((5, 3)), kvstore=store)
    with pytest.raises(ckptfs.CorruptCheckpointError, match="outside the checkpoint"):
        ckptfs.load(tmp_path / "step")


@pytest.mark.parametrize("kind", ["orbax", "plain", "t5x", "ours", "zarr"])
def test_any_file_that_is_an_lfs_pointer_is_named(theirs, tmp_path, kind):
    where = {"orbax": theirs / "run/1", "plain": theirs / "plain"}.get(kind, tmp_path / "a")
    if kind == "t5x":
        write_t5x(where, np.ones((5, 3)))
    elif kind in ("ours", "zarr"):
        ckptfs.save(where, TREE, layout="zarr" if kind == "zarr" else "ocdbt")
    expected, refused = ckptfs.load(where), 0
    for file in [path for path in where.rglob("*") if path.is_file()]:
        content = file.read_bytes()
        make_pointer(file)
        try:
            assert_same(ckptfs.load(where), expected)
        except ckptfs.CorruptCheckpointError as error:
            assert "Git LFS pointer" in str(error) and file.name in str(error)
            assert "Git LFS pointer" in str(ckptfs.verify(where))
            refused += 1
        file.write_bytes(content)
    assert refused >= 3


def test_a_pointer_of_just_the_size_of_a_chunk_is_not_taken_for_values(theirs):
    array = theirs / "plain/w"
    fields = json.loads((array / ".zarray").read_text())
    (array / ".zarray").write_text(json.dumps({**fields, "compressor": None}))
    (array / "0").write_bytes(TREE["w"].tobytes())
    make_pointer(array / "0")
    assert (array / "0").stat().st_size == TREE["w"].nbytes
    with pytest.raises(ckptfs.CorruptCheckpointError, match="Git LFS pointer"):
        ckptfs.load(theirs / "plain")


@pytest.mark.parametrize("main", ["state", "pytree"])
def test_a_run_never_resumes_from_a_look_alike_of_its_lost_state(tmp_path, main):
    with ocp.CheckpointManager(tmp_path) as run:
        for step in (1, 2):
            trees = {main: {"w": np.full(2, step)}, "ema": {"w": np.full(2, -step)}}
            items = {name: ocp.args.StandardSave(tree) for name, tree in trees.items()}
            run.save(step, args=ocp.args.Composite(**items))
    shutil.rmtree(tmp_path / "2" / main)
    assert ckptfs.load(tmp_path / "2", item="ema")["w"].tolist() == [-2, -2]
    with ckptfs.CheckpointManager(tmp_path) as run:
        with pytest.raises(ckptfs.CorruptCheckpointError, match=f"{main} is missing"):
            run.resume({"w": np.zeros(2, int)})
        with pytest.warns(UserWarning, match="damaged step 2"):
            start, state = run.resume({"w": np.zeros(2, int)}, fallback=True)
    assert (start, state["w"].tolist()) == (2, [1, 1])
