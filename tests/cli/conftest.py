import json
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
import pytest

import ckptfs
from ckptfs.cli import main
from tests.support.trees import sharded


class Output(NamedTuple):
    out: str
    err: str

    @property
    def lines(self):
        """With the padding between columns taken out."""
        return [" ".join(line.split()) for line in self.out.splitlines()]

    @property
    def json(self):
        return json.loads(self.out, parse_constant=pytest.fail)


@pytest.fixture
def cli(capsys, monkeypatch):
    """Runs the command in this process, and checks its exit code and the form of any error."""
    monkeypatch.delenv("COLUMNS", raising=False)

    def run(*arguments, code=0):
        actual = main(list(map(str, arguments)))
        output = Output(*capsys.readouterr())
        assert actual == code, output
        if code > 1:
            assert output.err.startswith("ckptfs: error: ") and output.err.count("\n") == 1
            assert output.out == ""
        return output

    return run


@pytest.fixture
def run(tmp_path):
    """A run with the steps 9 and 10."""
    with ckptfs.CheckpointManager(tmp_path / "run") as manager:
        for step in (9, 10):
            w = sharded(np.arange(32, dtype=np.float32).reshape(8, 4) * step, (4, 2), "x", "y")
            tree = {"params": {"w": w, "b": jnp.ones(4, jnp.bfloat16)}, "step": step}
            manager.save(step, tree, metrics={"loss": 1 / step})
    return tmp_path / "run"


@pytest.fixture
def damaged(run):
    """Step 9 of `run`, with the last value of `params/w` changed."""
    (file,) = (run / "9").glob("**/*.data")
    file.write_bytes(file.read_bytes().replace(np.float32(31 * 9).tobytes(), bytes(4)))
    return run / "9"
