import os
import shutil
import time
from types import SimpleNamespace

import pytest
from commands import quick_commands  # noqa: F401 (it is used by every test here)
from hub_server import WRITER, Hub
from huggingface_hub import constants, hf_api
from huggingface_hub.utils import _http, _xet
from transformers.utils import hub as transformers_hub

from hf_mod.hub import repository


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """Points this process, and any that it starts, at a new stand-in. The client reads most settings at import."""
    with Hub() as server:
        environment = {"HF_ENDPOINT": server.url, "HF_HOME": str(tmp_path / "home"), "HF_TOKEN": WRITER}
        environment |= {"HF_HUB_DISABLE_XET": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "NO_PROXY": "127.0.0.1"}
        for name in [name for name in os.environ if name.startswith(("HF_", "HUGGING", "TRANSFORMERS_"))]:
            monkeypatch.delenv(name)
        for name, value in environment.items():
            monkeypatch.setenv(name, value)
        settings = {
            "ENDPOINT": server.url,
            "HUGGINGFACE_CO_URL_TEMPLATE": server.url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "cache"),
            "HF_TOKEN_PATH": str(tmp_path / "token"),
            "HF_HUB_DISABLE_XET": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
            "HF_HUB_OFFLINE": False,
        }
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setattr(hf_api.api, "endpoint", server.url)
        monkeypatch.setattr(transformers_hub, "_hf_api", None)
        server.waits = []  # the seconds that the client has slept for, in no time
        for module in (_http, repository):
            monkeypatch.setattr(module, "time", SimpleNamespace(**vars(time) | {"sleep": server.waits.append}))
        yield server
        server.shutdown()


@pytest.fixture
def folder(converted, tmp_path):
    return shutil.copytree(converted, tmp_path / "routed")


@pytest.fixture
def xet(hub, monkeypatch, tmp_path):
    """The real Xet client, which reads its settings when a session starts. It tries each request twice, at once."""
    settings = {"CLIENT_RETRY_BASE_DELAY": "1ms", "CLIENT_RETRY_MAX_ATTEMPTS": "1", "CACHE": str(tmp_path / "xet")}
    for name, value in (settings | {"DATA_DEFAULT_CAS_ENDPOINT": f"{hub.url}/xet"}).items():
        monkeypatch.setenv(f"HF_XET_{name}", value)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", False)
    monkeypatch.setattr(_xet, "_GLOBAL_XET_HOLDER", _xet.XetSessionHolder())
