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


def test_layers_come_with_their_options(cli):
    entries = by_scheme(cli)
    assert [entries[name]["kind"] for name in ("file", "cache", "throttle")] == [
        "backend",
        "layer",
        "layer",
    ]
    assert entries["cache"]["options"]["cache_size"].endswith("(default: 10GB)")
    assert entries["encrypt"]["options"]["encrypt_key"].endswith("(secret)")
    assert "encrypt+SCHEME:// layer from ckptfs" in cli("backends").lines


def test_remotes_are_listed_without_secrets_and_work_in_commands(cli, run, tmp_path, monkeypatch):
    config = tmp_path / "remotes.toml"
    config.write_text(f"""
        [remotes]
        lab.url = "{run}"
        vault = {{ url = "encrypt+memory://a/b", options = {{ encrypt_key = "{"5a" * 32}" }} }}
        gs.url = "memory://a"
    """)
    monkeypatch.setenv("CKPTFS_CONFIG", str(config))
    output = cli("backends")
    assert {f"vault:// remote from {config}", "url: encrypt+memory://a/b"} <= set(output.lines)
    assert "belongs to a backend" in output.out and "5a5a" not in output.out
    cli("cp", "lab://9", "vault://9")
    cli("verify", "vault://9")
    config.write_text("[remotes")
    assert "not valid TOML" in cli("backends").out
