import pytest

from ckptfs._storage import registry
from tests.conformance.distributions import install


@pytest.fixture
def site(tmp_path, monkeypatch):
    """A folder whose distributions count as installed."""
    monkeypatch.syspath_prepend(tmp_path)
    registry.providers.cache_clear()
    yield tmp_path
    registry.providers.cache_clear()


def by_scheme(cli):
    return {backend["scheme"]: backend for backend in cli("backends", "--json").json}


def test_schemes_come_with_package_options_and_capabilities(cli):
    backends = by_scheme(cli)
    assert backends.keys() >= {"file", "memory", "gs", "gcs", "s3", "fsspec"}
    assert backends["gs"]["packages"] == ["ckptfs"] and "endpoint" in backends["gs"]["options"]
    assert [backends[s]["capabilities"]["atomic_rename"] for s in ("file", "gs")] == [True, False]
    lines = cli("backends").lines
    assert {"gs:// from ckptfs", "fsspec+PROTOCOL:// from ckptfs"} <= set(lines)
    assert lines[lines.index("file:// from ckptfs") + 2].startswith("capabilities: atomic_rename")
    assert f"endpoint: {backends['gs']['options']['endpoint']}" in lines


def test_a_broken_or_contested_scheme_hides_no_other(cli, site):
    (site / "broken_plug_in.py").write_text("raise RuntimeError('no driver')")
    install(site, "one", {"broken": "broken_plug_in:Storage", "twice": "one:Storage"})
    install(site, "two", {"twice": "two:Storage", "fine": "tests.support.backends:FiveMethods"})
    backends = by_scheme(cli)
    assert "failed to import: no driver" in backends["broken"]["error"]
    assert "claimed by one (one:Storage) and two" in backends["twice"]["error"]
    assert (backends["fine"]["packages"], backends["fine"]["error"]) == (["two"], None)
    assert backends["file"]["error"] is None
    assert f"unusable: {backends['broken']['error']}" in cli("backends").lines
    assert "no driver" in cli("ls", "broken://a", code=5).err
