"""This version's Client and command, against a sidecar that knows more words and keys."""

import asyncio
import json
from contextlib import asynccontextmanager

import msgspec
from aiohttp import web

from asyncrunner import AttemptRecord, Client, JobRecord, ToolReport
from asyncrunner.galaxy import handover
from asyncrunner.model.outcome import CAUSES
from asyncrunner.model.state import STATES
from asyncrunner.sidecar import app, openapi
from tests.support.helpers import cli

STATE, CAUSE = "archived\x1b[2J", "licence\x1b[2J"
NEW = {"a_new_key": {"with": ["anything"]}}


def filled(kind, **given):
    return dict.fromkeys(kind.__struct_fields__) | given | NEW


def attempt(number, action):
    decision = {"action": action, "rule": "always", "changes": {"licences": 2, "queue": {"now": "b"}}} | NEW
    evidence = [{"source": "stderr", "text": "no licence"} | NEW]
    place = {"destination": "d", "backend": "b", "restarts": 0, "exit_codes": [], "granted": NEW}
    return filled(
        AttemptRecord, number=number, cause=CAUSE, certainty="guessed", evidence=evidence, decision=decision, **place
    )


JOB = filled(JobRecord, name="j", state=STATE, submitted_at=0, adopted=False) | {
    "job": {"command": "true", "destination": {"resubmit": [{"action": "escalate"} | NEW]} | NEW} | NEW,
    "attempts": [attempt(1, "retry"), attempt(2, "escalate")],
}
EVENT = {"id": 1, "time": 0, "name": "j", "state": STATE, "attempt": 2, "cause": CAUSE, "reason": None} | NEW
ANSWERS = {
    "/v1/jobs/j": JOB,
    "/v1/jobs": {"jobs": [JOB | {"state": "running"}], "next": None},
    "/v1/cancel": {"jobs": [JOB]},
    "/v1/status": {"counts": dict.fromkeys(STATES, 0) | {STATE: 1}, "backends": [{"name": "b"} | NEW]}
    | {"last_event_id": 0},
    "/v1/report": {
        "tools": [
            dict.fromkeys(ToolReport.__struct_fields__, 1) | {"tool": "t", "failures": {CAUSE: 7}, "filled_in": [CAUSE]}
        ]
    },
    "/v1/failure-groups": {"groups": [{"count": 1, "cause": CAUSE, "message": CAUSE, "jobs": ["k"]} | NEW]},
    "/v1/overview": {"seconds_left": None, "tools": [], "queued_by_reason": {}, "waiting_by_reason": {}},
    "/v1/failures": {"failures": [{"start": 0, "cause": CAUSE, "count": 7} | NEW]},
}


@asynccontextmanager
async def later_sidecar():
    """Gives its URL."""

    async def answer(request):
        if request.path == "/v1/events":
            return web.Response(text=f"id: 1\ndata: {json.dumps(EVENT)}\n\n")
        return web.json_response(ANSWERS[request.path] | NEW)

    server = web.ServerRunner(web.Server(answer))
    await server.setup()
    try:
        await web.TCPSite(server, "127.0.0.1", 0).start()
        yield f"http://127.0.0.1:{server.addresses[0][1]}"
    finally:
        await server.cleanup()


async def test_the_client_hands_on_words_that_it_does_not_know():
    async with later_sidecar() as url, Client(url) as client:
        job = await client.wait("j")
        assert job == msgspec.json.decode(json.dumps(JOB), type=JobRecord)
        last = job.attempts[-1]
        assert (job.state, last.cause, last.certainty, last.decision.action) == (STATE, CAUSE, "guessed", "escalate")
        assert job.job.destination.resubmit[0].action == "escalate"
        assert (await client.counts())[STATE] == 1
        assert (await client.report())[0].failures == {CAUSE: 7}
        assert (await client.failures())[0].cause == CAUSE
        assert (await client.failure_groups())[0].cause == CAUSE
        events = client.events()
        event = await anext(events)
        await events.aclose()
        assert (event.state, event.cause) == (STATE, CAUSE)


async def test_the_command_shows_them_as_text():
    expected = {
        "explain j": ["is archived", "Attempt 2 failed (licence", "try again: licences 2", "decision  escalate"],
        "status": ["1 archived"],
        "wait": ["j archived", "1 job, 2 attempts: 1 archived"],
        "cancel j": ["j is unchanged: archived"],
        "report": ["7 licence"],
        "report --csv": ["failures_licence", ",7\n"],
    }
    async with later_sidecar() as url:
        for line, parts in expected.items():
            result = await asyncio.to_thread(cli, *line.split(), "--url", url, status=int(line == "wait"))
            assert [part for part in parts if part not in result.stdout] == []
            assert "\\x1b[2J" in result.stdout  # escaped, since a terminal would obey it


def test_galaxy_is_told_of_a_cause_that_the_plug_in_does_not_know():
    job = msgspec.convert(JOB | {"state": "failed"}, JobRecord)
    verdict = handover.verdict_on(job, has_exit_code=True)
    assert verdict == ("unknown_error", f"This job failed ({CAUSE}).\nstderr: no licence", True)


def test_the_openapi_document_lists_the_words_of_this_version():
    schemas = openapi.document(app.ENDPOINTS)["components"]["schemas"]
    assert schemas["JobRecord"]["properties"]["state"]["enum"] == sorted(STATES)
    assert schemas["FailureCount"]["properties"]["cause"]["enum"] == sorted(CAUSES)
    assert schemas["Rule"]["properties"]["action"]["enum"] == ["fail", "pause", "retry"]
