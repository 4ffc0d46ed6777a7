import json
import sys
import uuid

import pytest

from leasebook.claude import ClaudeError, ClaudeHost

from ..support import linux
from .programs import run_offline


@linux
@pytest.mark.slow
def test_the_real_claude_code_and_codex_block_ask_wake_restart_and_report(tmp_path):
    assert run_offline("team_journey", tmp_path, "claude", "codex") == "consumed\n"


def test_claude_code_is_not_resumed_beside_an_open_conversation(tmp_path, monkeypatch):
    for name in ("CLAUDE_CONFIG_DIR", "XDG_STATE_HOME", "LOCALAPPDATA"):
        monkeypatch.setenv(name, str(tmp_path))
    thread = str(uuid.uuid4())
    (tmp_path / "projects/p").mkdir(parents=True)
    (tmp_path / f"projects/p/{thread}.jsonl").write_text(json.dumps({"cwd": str(tmp_path)}))
    listing = f"print({json.dumps([{'sessionId': thread}])!r})"
    host = ClaudeHost([sys.executable, "-c", listing], timeout=0.1)
    others = (str(uuid.uuid4()), "*", "--continue", thread.upper(), thread.replace("-", ""))
    assert host.reachable(thread) and not any(map(host.reachable, others))
    with pytest.raises(ClaudeError, match="no hook of it took"), host.wake(thread, "Hello"):
        pass
    assert not list(tmp_path.glob(f"leasebook/claude/{thread}*"))
