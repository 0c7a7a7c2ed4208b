"""No other tree, and no fresh start, stands in for the state of a foreign step."""

import shutil

import pytest

import ckptfs
from tests.support.backends import plant
from tests.support.trees import version, which_version


def test_a_checkpoint_saved_inside_a_step_of_orbax_is_none_of_its_items(tmp_path, steps_to_copy):
    plant(ckptfs.locate(tmp_path / "1"), steps_to_copy["orbax-ocdbt"])
    ckptfs.save(tmp_path / "1/eval", version(5))
    assert which_version(ckptfs.CheckpointManager(tmp_path).load(1)) == 1


def test_no_other_tree_stands_in_for_a_lost_state_of_any_name(tmp_path):
    import orbax.checkpoint as ocp

    with ocp.CheckpointManager(tmp_path) as run:
        trees = {name: ocp.args.PyTreeSave(version(1)) for name in ("model", "ema")}
        run.save(1, args=ocp.args.Composite(**trees))
    shutil.rmtree(tmp_path / "1/model")
    with pytest.raises(ckptfs.CorruptCheckpointError, match="missing"):
        ckptfs.CheckpointManager(tmp_path, state_name="model").resume(version(0))


def test_an_emptied_file_of_flax_is_no_fresh_run(tmp_path):
    (tmp_path / "checkpoint_3").touch()
    with pytest.raises(ckptfs.CorruptCheckpointError):
        ckptfs.CheckpointManager(tmp_path, step_prefix="checkpoint").resume(version(0))
