import pytest


@pytest.fixture(autouse=True)
def models(tmp_path, monkeypatch):
    """The folder of downloaded and converted models, empty for each test."""
    monkeypatch.setenv("TUNEFORK_HOME", str(tmp_path / "home"))
    return tmp_path / "home/models"
