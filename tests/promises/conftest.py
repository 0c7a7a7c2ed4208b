import pytest

import ckptfs
from tests.promises.control import repeatable
from tests.promises.outcomes import save_step
from tests.support.backends import Serial, files
from tests.support.trees import version


@pytest.fixture
def controlled():
    with repeatable():
        yield


@pytest.fixture(params=["rename", "marker"])
def storage(request, controlled):
    return Serial(request.param)


@pytest.fixture(scope="session")
def orbax_files(tmp_path_factory):
    """Version 1, as Orbax writes it."""
    import orbax.checkpoint as ocp

    path = tmp_path_factory.mktemp("orbax") / "a"
    ocp.PyTreeCheckpointer().save(path, version(1), custom_metadata={"version": 1})
    return files(ckptfs.locate(path))


@pytest.fixture(scope="session")
def steps_to_copy(tmp_path_factory):
    """Step 1 as ckptfs and as Orbax write it, in each layout."""
    import orbax.checkpoint as ocp

    root = tmp_path_factory.mktemp("steps")
    for layout in ("ocdbt", "zarr"):
        save_step(root / f"ckptfs-{layout}", 1, layout=layout)
        handlers = {
            "default": ocp.PyTreeCheckpointHandler(use_ocdbt=layout == "ocdbt"),
            "config": ocp.JsonCheckpointHandler(),
        }
        with ocp.CheckpointManager(root / f"orbax-{layout}", item_handlers=handlers) as run:
            items = {"default": ocp.args.PyTreeSave(version(1)), "config": ocp.args.JsonSave({})}
            run.save(1, args=ocp.args.Composite(**items))
    return {path.name: files(ckptfs.locate(path / "1")) for path in root.iterdir()}
