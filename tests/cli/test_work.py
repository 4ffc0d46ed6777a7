"""`leasebook work`, and the queue's other commands."""

import os
import signal
import subprocess
import time
from pathlib import Path

import pytest

from bench.servers import until

from ..support import posix

pytestmark = posix


@pytest.fixture
def ask(live):
    for agent in "aq":
        live.register(agent)

    def request(brief, **more):
        return live.request(sender="a", receiver="q", key=brief, brief=brief, **more).handoff.id

    return request


def test_each_way_that_a_command_can_end_is_recorded_and_the_queue_goes_on(cli, live, ask):
    expected = {
        'echo "é $LEASEBOOK_AGENT $LEASEBOOK_ATTEMPT"': "é q 1\n",
        "echo why; exit 3": "its command exited with status 3: why",
        "kill -9 $$": "its command was ended by signal 9",
        r"printf '\377'": "its output is not UTF-8 text",
        "yes": "its output is larger than 1 MiB",
        "sleep 60": "no report",
        "echo $LEASEBOOK_HANDOFF": None,
    }
    ids = {ask(brief): text for brief, text in expected.items()}
    second = ask("[ $LEASEBOOK_ATTEMPT = 2 ]", attempts=2, backoff=0)
    assert cli.run("work q -j3 --idle 0 --time-limit 5 -- sh").returncode == 0
    results = {found.id: found.result for found in live.results("a", timeout=0)}
    assert not results.pop(second).failed
    for id, text in ids.items():
        assert results[id].text.startswith(text or id), results[id]
        assert results[id].failed == (text not in (None, "é q 1\n"))


def test_a_command_that_is_missing_uses_up_no_attempt(cli, live, ask):
    id = ask("anything")
    done = cli.run("work q -- no-such-program")
    assert (done.returncode, live.handoff(id).attempts_left) == (127, 1)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.parametrize("twice", [False, True])
def test_one_signal_lets_commands_finish_and_a_second_gives_their_requests_back(
    cli, live, ask, tmp_path, number, twice
):
    running, waiting = ask("touch on; until [ -e go ]; do sleep 0.02; done"), ask("true")
    with cli.start("work q -- sh", start_new_session=True) as worker:
        until((tmp_path / "on").exists, "the command")
        os.killpg(worker.pid, number)
        time.sleep(0.3)
        if twice:  # signals that come too close together count as one
            until(lambda: os.killpg(worker.pid, number) or worker.poll(), "its end", pause=0.3)
        else:
            (tmp_path / "go").touch()
        assert worker.wait(30) == (-number if twice else 0)
    found = live.handoff(running)
    ended = ("requested", "returned", 1) if twice else ("reported", "succeeded", 0)
    assert (found.state, found.attempts[0].ending, found.attempts_left) == ended
    assert live.handoff(waiting).attempts == ()


def test_a_killed_worker_takes_its_command_along_and_another_gets_the_job(cli, live, ask, tmp_path):
    id = ask(
        "[ $LEASEBOOK_ATTEMPT = 2 ] || { sleep 60 & echo $! >pid; wait; }", attempts=2, backoff=0
    )
    with cli.start("work q --ttl 1 -- sh", stderr=subprocess.DEVNULL) as worker:
        pid = until(lambda: (file := tmp_path / "pid").exists() and file.read_text(), "the command")
        worker.kill()
    until(lambda: not Path(f"/proc/{int(pid)}").exists(), "its end")
    until(lambda: live.handoff(id).state == "requested", "the lapse")
    assert cli.run("work q --idle 0 -- sh").returncode == 0
    assert [attempt.ending for attempt in live.handoff(id).attempts] == ["lapsed", "succeeded"]


def test_a_queue_by_hand(cli, ask):
    first = ask("first")
    cli("handoff request --from a --to q --key 2 --brief Do --priority -5 --after", first[:8])
    key = (got := cli("handoff receive q"))["key"]
    assert got["handoff"]["id"] == first and got["held"]
    assert cli("handoff receive q", status=1)["code"] == "none_ready"
    cli("handoff abort --agent q --reason tired --key", key, first)
    assert cli.run("handoff results a --format json").stdout.count('"state":"blocked"') == 1
    cli("handoff retry --agent a --key 1", first)
    report = f"handoff report {first} --agent q --text Good --key"
    key = cli("handoff receive q")["key"]
    assert "brief" in cli(report, key, "--then", '{"receiver":"a","key":"n"}', status=2)["message"]
    cli(report, key, "--then", '{"receiver": "a", "key": "n", "brief": "Next"}')
    assert [found["brief"] for found in cli("handoff inbox a")["handoffs"]] == ["Next"]
    assert cli("handoff receive q")["handoff"]["priority"] == -5
