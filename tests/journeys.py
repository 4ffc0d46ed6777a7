"""Journeys through the command line, each step a new process."""

import json
from hashlib import sha256

ODD_BYTES = b"one\r\ntwo\x1a\0" + "três 三".encode() + b"\xff"


def head(cli):
    return cli("verify")["seq"]


def wrong_key(cli, op):
    holder = f"{op} {op}-task --owner a" + " --new-owner b --new-key next" * (op == "transfer")
    cli(f"acquire {op}-task --owner a --idempotency-key original")
    before = head(cli)
    refusal = cli(f"{holder} --key fresh --expected-version 1", status=1)
    assert (refusal["code"], refusal["mismatch"]) == ("lease_cas_mismatch", ["key"])
    assert "key that this generation was acquired" in refusal["message"]
    assert cli(f"{holder} --key fresh --expected-version 7", status=1)["code"] == "version_mismatch"
    assert head(cli) == before
    elsewhere = type(cli)(command=cli.command, cwd=cli.cwd)  # with no $LEASEBOOK to lean on
    inspected = elsewhere.run("", *refusal["inspect"])
    assert (inspected.returncode, json.loads(inspected.stdout)["lease"]["version"]) == (0, 1)
    assert "original" not in inspected.stdout
    applied, replayed = (cli(f"{holder} --key original --expected-version 1") for _ in range(2))
    assert (applied["outcome"], replayed["outcome"]) == ("applied", "replayed")
    assert (replayed["receipt"], head(cli)) == (applied["receipt"], before + 1)


def handoff_with_retries(cli, workspace):
    def twice(line, *more):
        first, second = cli(line, *more), cli(line, *more)
        assert (first["outcome"], second["outcome"]) == ("applied", "replayed")
        assert first["receipt"] == second["receipt"]
        return second

    (workspace / "input.bin").write_bytes(ODD_BYTES)
    (workspace / "output.txt").write_bytes(b"result")
    at = ("--workspace", workspace)
    for agent in "ab":
        twice(f"agent register {agent}")
    twice("acquire t --owner a --key held")
    twice(
        "handoff request --sender a --receiver b --key review --brief Review --revision 4f2a9c1 "
        "--input input.bin --lease t --lease-key held",
        *at,
    )
    id = cli("handoff inbox b")["handoffs"][0]["id"][:8]
    adopted = twice(f"handoff adopt {id} --agent b --key mine", *at)
    assert (adopted["held"], adopted["lease"]["owner"], adopted["lease"]["generation"]) == (
        True,
        "b",
        2,
    )
    twice(
        f"handoff report {id} --agent b --key mine --text Good --artifact output.txt",
        "--revision=77b0e3d",
        *at,
    )
    (found,) = cli("handoff outbox a")["handoffs"]  # the requester remembers nothing
    assert cli(f"handoff wait {found['id']} --timeout 5")["handoff"]["state"] == "reported"
    handoff = twice(f"handoff consume {found['id']} --agent a --key once")["handoff"]
    assert (handoff["revision"], handoff["result"]["revision"]) == ("4f2a9c1", "77b0e3d")
    assert handoff["inputs"][0]["sha256"] == sha256(ODD_BYTES).hexdigest()
    assert handoff["result"]["artifacts"][0]["sha256"] == sha256(b"result").hexdigest()
    events = [
        json.loads(line) for line in cli.run("log --task t --format json").stdout.splitlines()
    ]
    assert [event["kind"] for event in events] == [
        "acquire",
        "request",
        "adopt",
        "report",
        "consume",
    ]
    assert cli(f"handoff adopt {id} --agent b --key mine", *at, status=3)["held"] is False
