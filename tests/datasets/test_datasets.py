import functools
import hashlib
import http.server
import threading

import numpy as np
import pandas as pd
import pytest

import irlnx
from irlnx import InputError, datasets, discounts
from irlnx.datasets import buses
from irlnx.datasets.dataset import Archive


@pytest.fixture
def serve(tmp_path, monkeypatch):
    """Serves a folder on the loopback interface, with an empty cache."""
    monkeypatch.setattr(pytest.importorskip("pooch"), "os_cache", lambda _: tmp_path / "cache")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    servers = []

    def start(folder):
        monkeypatch.delenv("IRLNX_DATA", raising=False)
        handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=folder)
        servers.append(http.server.HTTPServer(("127.0.0.1", 0), handler))
        threading.Thread(target=servers[-1].serve_forever, args=(0.01,), daemon=True).start()
        return f"http://127.0.0.1:{servers[-1].server_port}/"

    yield start
    for server in servers:
        server.shutdown()
        server.server_close()


def test_a_download_is_checked_and_cached(serve, tmp_path):
    (tmp_path / "good").write_bytes(b"1 2 3")
    (tmp_path / "altered").write_bytes(b"1 2 4")
    digests = dict.fromkeys(["good", "altered", "absent"], hashlib.sha256(b"1 2 3").hexdigest())
    archive = Archive("test", serve(tmp_path), digests)
    assert archive.read("good", None) == b"1 2 3"
    with pytest.raises(InputError, match="SHA-256 differs"):
        archive.read("altered", None)
    with pytest.raises(InputError, match=r"Could not download.*absent.*folder="):
        archive.read("absent", None)
    (tmp_path / "good").unlink()
    assert archive.read("good", None) == b"1 2 3"
    assert [path.name for path in (tmp_path / "cache" / "test").iterdir()] == ["good"]


def test_a_named_folder_is_checked(tmp_path):
    with pytest.raises(InputError, match=r"g870\.asc is not in"):
        datasets.rust_bus(folder=tmp_path)
    (tmp_path / "g870.asc").write_text("1")
    with pytest.raises(InputError, match="not the published file"):
        datasets.rust_bus(folder=tmp_path)
    with pytest.raises(InputError, match="Unknown bus group 5"):
        datasets.rust_bus(5, folder=tmp_path)


def test_the_buses_match_the_reference_table(data):
    if not (reference := data / "rust_bus" / "bus.csv").exists():
        pytest.skip("the data folder has no bus.csv to compare with")
    table = datasets.rust_bus(folder=data).table
    pd.testing.assert_frame_equal(table, pd.read_csv(reference, dtype={"increment": "Int64"}))


def test_the_buses_download(data, serve, monkeypatch):
    url = serve(data / "rust_bus" / "raw")
    monkeypatch.setattr(buses, "ARCHIVE", buses.ARCHIVE._replace(url=url))
    assert datasets.rust_bus(4).demos.n_decisions == 4292


def test_the_mice_match_the_reference_tables(data):
    if not (folder := data / "labyrinth").exists():
        pytest.skip("the data folder has no labyrinth")
    mice = datasets.labyrinth(folder=data)
    pd.testing.assert_frame_equal(mice.table, pd.read_csv(folder / "decisions.csv"))
    moves = mice.mdp.transitions.drop(columns="probability")
    real = pd.read_csv(folder / "transitions.csv").query(
        "state != next_state | state + 3 == action"
    )
    assert moves.values.tolist() == real.values.tolist() and len(moves) == 253


@pytest.mark.parametrize("discount", [discounts.Exponential(0.9), discounts.Hyperbolic(0.5)])
def test_the_mice_do_not_show_their_discount(data, discount):
    train, test = (datasets.labyrinth(split, folder=data) for split in ("train", "test"))
    agent = irlnx.Agent(discount.truncated(30), "naive", backup="soft")
    model, learn = irlnx.rewards.Tabular("next_state"), list(discount.params)
    result = irlnx.fit(train.mdp, train.demos, model, agent, learn=learn)
    assert result.converged and "discount is not identified" in " ".join(result.notes)
    assert np.log(result.predict(test.demos).probability).mean() == pytest.approx(-0.8737, abs=1e-4)
