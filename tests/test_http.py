"""The sidecar's routes, as a client of one's own meets them."""

import asyncio
import io
import json
import os
import stat
import subprocess
import sys
from pathlib import Path

import aiohttp
import pytest

from asyncrunner import Client, Config, InputError, Runner, StateError, Unavailable
from asyncrunner.sidecar import protocol, streams
from asyncrunner.sidecar.access import open_port
from asyncrunner.sidecar.app import ENDPOINTS, make_app
from asyncrunner.store.database import Database
from tests.support.doors import over_http, served
from tests.support.helpers import job, sidecar, until, until_state, write
from tests.support.simulated_slurm import FOREVER

TOKEN = "a-token-that-is-long-enough"
JSON = {"Content-Type": "application/json"}
GUARDED = [(each.method, each.path.format(name="j")) for each in ENDPOINTS if not each.is_open]


async def refusal(request):
    async with request as response:
        error = (await response.json())["error"]
        assert (error.keys(), protocol.STATUS_OF[error["code"]]) == (
            {"code", "message", "problem", "keys", "name"},
            response.status,
        )
        return f"{response.status} {error['message']}"


async def answer(request):
    async with request as response:
        assert response.status == 200, await response.text()
        return await response.json()


async def next_event(response):
    while not (line := await response.content.readline()).startswith(b"id: "):
        assert line, "the stream has ended"
    event = json.loads((await response.content.readline()).removeprefix(b"data: "))
    assert event["id"] == int(line[4:])
    return event


async def test_the_openapi_document_has_the_routes_and_no_others(slurm):
    async with over_http(slurm.config()) as (runner, http):
        document = await answer(http.get("/v1/openapi.json"))
        assert (await http.head("/healthz")).status == 200
    routes = {(route.method.lower(), route.resource.canonical) for route in make_app(runner, None).router.routes()}
    routes = {(method, path) for method, path in routes if method != "head"}
    described = {(method, path) for path, item in document["paths"].items() for method in item}
    assert described == {(method, path) for method, path in routes if path != "/" and not path.startswith("/static/")}


def test_requests_made_from_the_schema_meet_no_server_error_and_get_answers_that_fit_it():
    """Jobs go to a Slurm that is not there, so that no made-up command is run."""
    backends = "backends: {hpc: {type: slurm, workdir: jobs, setup: PATH=/nowhere}}\n"
    write("asyncrunner.yaml", backends)
    checks = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"
    with sidecar("--listen", "127.0.0.1:0", "--token-file", write("token", TOKEN)) as process:
        options = f"--checks {checks} --max-examples 40 --generation-deterministic --phases examples,coverage,fuzzing"
        # The stream of events has no end, and neither has a log that is followed.
        options += " --exclude-path /v1/events --suppress-health-check all --warnings off"
        write("schemathesis.toml", '[parameters]\n"query.follow" = false\n')
        command = [Path(sys.executable).with_name("schemathesis"), "run", f"{process.url}/v1/openapi.json"]
        result = subprocess.run(
            [*command, *options.split(), "-H", f"Authorization: Bearer {TOKEN}"], capture_output=True, text=True
        )
    assert result.returncode == 0, result.stdout + result.stderr
    assert f"Tested: {len(ENDPOINTS) - 2}" in result.stdout, result.stdout


@pytest.mark.parametrize(
    ("line", "body", "expected"),
    [
        ("GET /v2/jobs", None, "404 there is no such route"),
        ("DELETE /v1/jobs", None, "405 this route does not take DELETE; use GET, POST"),
        ("GET /v1/jobs/nobody", None, "404 there is no job named 'nobody'"),
        ("GET /v1/jobs/nobody/logs?follow=true", None, "404 there is no job"),
        ("GET /v1/jobs?stat=failed", None, "400 stat: unknown parameter; did you mean 'state'?"),
        ("GET /v1/jobs?limit=1&limit=2", None, "400 limit: it is given twice"),
        ("GET /v1/jobs?limit=ten", None, "400 limit: Expected `int`"),
        ("GET /v1/failures?step=nan", None, "400 step: "),
        ("GET /v1/events?after=-1", None, "400 after: "),
        ("GET /v1/events?after=5", None, "410 after: the last event is 0"),
        ("POST /v1/jobs", "", "400 the body is not JSON"),
        ("POST /v1/jobs", b"\xff\xfe\xfd", "400 the body is not JSON"),
        ("POST /v1/jobs", "[" * 100_000, "400 the body is nested too deeply"),
        ("POST /v1/jobs", '{"command": "a", "command": "b"}', "400 'command' is set twice"),
        ("POST /v1/jobs", '{"command": "a", "memroy": "1G"}', "400 memroy: unknown key; did you mean 'memory'?"),
        ("POST /v1/jobs", '[{"command": "a"}, 7]', "400 [1]: expected keys and values"),
        ("POST /v1/jobs", '{"command": "a", "\\udc80": 1}', "400 \\udc80: unknown key"),
        ("POST /v1/jobs", f"[{'0,' * 100_000}0]", "413 a request may be for 100,000 jobs, and this is for 100,001"),
        ("POST /v1/cancel", '{"name": "a"}', "400 Object contains unknown field `name`"),
        ("POST /v1/cancel", '{"names": ["\\udc80"]}', "404 there is no job"),
        ("POST /v1/retry", '{"names": [], "resources": {"self": 1}}', "400 resources.self: it is no resource"),
        ("POST /v1/adopt", '{"backend": "hpc", "ids": ["1; true"]}', "400 "),
    ],
    ids=lambda value: repr(value)[:30],
)
async def test_errors_have_one_shape(slurm, line, body, expected):
    async with over_http(slurm.config()) as (_, http):
        assert (await refusal(http.request(*line.split(), data=body, headers=JSON))).startswith(expected)


async def test_numbers_stay_as_they_were_typed(slurm):
    async with over_http(slurm.config()) as (runner, http):
        await answer(http.post("/v1/jobs", data='{"name": 7, "command": ["v", 1.10], "cores": 2}', headers=JSON))
        assert ((stored := (await runner.get("7")).job).command, stored.cores) == (["v", "1.10"], 2)


async def test_a_large_body_is_refused_before_it_is_read(slurm):
    async with served(slurm.config()):
        reader, writer = await asyncio.open_unix_connection(".asyncrunner/sidecar.sock")
        writer.write(b"POST /v1/jobs HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n")
        writer.write(b"Content-Length: %d\r\n\r\n" % (protocol.MAX_BODY + 1))
        assert (await reader.readuntil(b"64 MiB")).startswith(b"HTTP/1.1 413")
        writer.close()


async def test_so_is_one_that_does_not_say_its_size():
    async def endless():
        for _ in range(70):
            yield b" " * 2**20

    async with over_http(None) as (_, http):
        assert (await refusal(http.post("/v1/jobs", data=endless(), headers=JSON))).startswith("413 ")


async def test_secrets_are_only_in_the_answer_for_one_job(slurm):
    slurm.fate = lambda task: FOREVER
    own = {"env": {"B": "s3cret"}, "setup": "export C=s3cret", "params": {"export": "D=s3cret"}}
    own["galaxy_params"] = {"docker_run_extra_arguments": "-e E=s3cret"}
    async with over_http(slurm.config()) as (_, http):
        body = {"name": "j", "command": "true", "env": {"A": "s3cret"}, "destination": own}
        answers = [await answer(http.post("/v1/jobs", json=body))]
        answers += [await answer(http.post(f"/v1/{act}", json={"names": ["j"]})) for act in ("cancel", "retry")]
        answers += [await answer(http.get(f"/v1/{what}")) for what in ("status", "report", "jobs")]
        assert answers[-1]["jobs"][0]["job"]["env"] == {"A": "(hidden)"}
        async with http.get("/v1/events") as events:
            answers += [await next_event(events) for _ in range(3)]
        assert "s3cret" not in json.dumps(answers)
        assert (await answer(http.get("/v1/jobs/j")))["job"]["env"] == {"A": "s3cret"}


async def test_events_resume_from_the_header_and_the_stream_is_kept_alive(slurm):
    async with over_http(slurm.config()) as (runner, http):
        await runner.wait((await runner.submit(job())).name)
        async with http.get("/v1/events?after=1", headers={"Last-Event-ID": "2"}) as response:
            assert response.content_type == "text/event-stream"
            assert [(await next_event(response))["id"] for _ in range(2)] == [3, 4]
            assert await response.content.readuntil(b":\n") == b"\n:\n"


async def test_a_reader_that_takes_nothing_holds_up_nobody_and_misses_nothing(slurm):
    slurm.fate = lambda task: FOREVER
    jobs = [job(f"{n:0>1000}") for n in range(1500)]  # far more than the socket's buffers hold
    async with over_http(slurm.config({"max_active": 1})) as (runner, http), http.get("/v1/events") as slow:
        await runner.submit_many(jobs)
        async with http.get("/v1/events") as quick:
            assert [(await next_event(quick))["id"] for _ in jobs] == list(range(1, 1501))
        assert slow.content.total_bytes < 1000 * len(jobs)
        assert [(await next_event(slow))["id"] for _ in jobs] == list(range(1, 1501))


def streaming():
    """The tasks that are somewhere in the code that streams answers."""

    def is_there(waiting):
        code = getattr(waiting, "cr_code", None)
        return code is not None and (code.co_filename == streams.__file__ or is_there(waiting.cr_await))

    return [task for task in asyncio.all_tasks() if is_there(task.get_coro())]


async def test_a_reader_that_has_left_leaves_nothing_behind(slurm):
    slurm.fate = lambda task: FOREVER
    async with over_http(slurm.config()) as (runner, http):
        await runner.submit(job())
        await until_state(runner, "j", "running")  # so that no write finds out that the reader has gone
        for path in ("/v1/events", "/v1/jobs/j/logs?follow=true"):
            response = await http.get(path)
            await asyncio.sleep(1)
            assert len(streaming()) == 2  # the request's task, and the one that copies
            response.close()
            await until(lambda: not streaming(), patience=protocol.HEARTBEAT_S / 2)


async def test_while_the_state_cannot_be_written_it_is_not_ready_and_says_so(slurm, monkeypatch):
    async def full(self, work):
        raise StateError("the disk is full")

    async with over_http(slurm.config()) as (runner, http), Client() as client:
        assert await answer(http.get("/readyz")) == {"status": "ok"}
        with monkeypatch.context() as patch:
            patch.setattr(Database, "write", full)
            for name in ("first", "second"):
                assert (
                    await refusal(http.post("/v1/jobs", json={"name": name, "command": "x"})) == "503 the disk is full"
                )
            assert (await refusal(http.get("/readyz"))).startswith("503 ")
            assert await answer(http.get("/healthz")) == {"status": "ok"}
            assert "asyncrunner_event_loop_lag_seconds_count" in await client.metrics()
            patient = asyncio.create_task(client.submit(job("third")))
            await asyncio.sleep(10)
        assert (await runner.wait((await patient).name)).state == "succeeded"
        assert "second" not in [record.name for record in await runner.jobs()]


@pytest.mark.parametrize(
    "headers",
    [
        {"Origin": "http://example.org"},
        {"Origin": "null"},
        {"Origin": "http://localhost:3000"},
        {"Sec-Fetch-Site": "cross-site"},
        {"Sec-Fetch-Site": "same-site"},
        {"Host": "rebound.example.org", "Origin": "http://rebound.example.org", "Sec-Fetch-Site": "same-origin"},
    ],
)
async def test_a_page_of_another_origin_can_do_nothing(slurm, headers):
    async with over_http(slurm.config()) as (runner, http):
        for method, path in GUARDED:
            assert (await refusal(http.request(method, path, json={"command": "x"}, headers=headers))).startswith("403")
        assert (await refusal(http.post("/v1/jobs", data='{"command": "x"}'))).startswith("415 ")
        async with http.options("/v1/jobs", headers=headers) as preflight:
            assert not [name for name in preflight.headers if name.lower().startswith("access-control")]
        assert await runner.jobs() == []
        await answer(http.post("/v1/jobs", json={"command": "x"}, headers={"Origin": "http://localhost"}))


async def test_the_socket_is_its_owners_alone_however_open_and_deep_the_folder():
    os.makedirs(state := "deep/" * 30, mode=0o777)
    async with served(None, state), Client(state=state) as client:
        assert stat.S_IMODE(os.stat(f"{state}/sidecar.sock").st_mode) == 0o600
        assert await client.jobs() == []
    assert not os.path.exists(f"{state}/sidecar.sock")


async def test_a_port_needs_the_token_for_everything_about_jobs():
    async with served(None, port=open_port("127.0.0.1:0", TOKEN, None, None, False)) as runner:
        async with aiohttp.ClientSession(runner.url) as http:
            for header in ("", "Bearer", f"Bearer {TOKEN}x", f"Basic {TOKEN}", "Bearer é"):
                for method, path in GUARDED:
                    assert (await refusal(http.request(method, path, headers={"Authorization": header})))[:3] == "401"
            await answer(http.get("/healthz"))
        async with Client(runner.url, token=TOKEN) as right, Client(runner.url, token="wrong") as wrong:
            assert (await right.wait((await right.submit(job())).name)).state == "succeeded"
            with pytest.raises(InputError, match="token is missing or wrong"):
                await wrong.jobs()


async def test_tls():
    request = "openssl req -x509 -newkey rsa:2048 -nodes -keyout key -out cert -subj /CN=sidecar -addext"
    subprocess.run([*request.split(), "subjectAltName=IP:127.0.0.1"], check=True, capture_output=True)
    async with (
        served(None, port=open_port("127.0.0.1:0", TOKEN, "cert", "key", False)) as runner,
        Client(runner.url, token=TOKEN, ca_file="cert") as trusting,
        Client(runner.url) as doubting,
    ):
        assert (runner.url[:6], await trusting.jobs()) == ("https:", [])
        with pytest.raises(InputError, match="secure connection"):
            await doubting.jobs()


async def test_a_client_waits_for_its_sidecar_as_long_as_it_is_told(slurm):
    slurm.fate = lambda task: FOREVER
    async with Client(patience=3) as hasty, Client(patience=100) as patient:
        with pytest.raises(Unavailable, match=r"no sidecar answers at .*; start `asyncrunner serve`"):
            await hasty.jobs()
        submitting = asyncio.create_task(patient.submit(job()))
        await asyncio.sleep(20)
        async with served(slurm.config()):
            await submitting
            waits = [asyncio.create_task(client.wait("j")) for client in (hasty, patient)]
            await asyncio.sleep(5)
        with pytest.raises(Unavailable):
            await waits[0]
        slurm.finish(slurm.tasks[0], FOREVER)
        async with served(slurm.config()):
            assert (await waits[1]).state == "succeeded"


async def test_a_client_repeats_only_what_is_harmless_to_repeat():
    requests = []

    async def hang_up(reader, writer):
        requests.append((await reader.readline()).split()[1].partition(b"?")[0].decode())
        writer.close()

    async with await asyncio.start_unix_server(hang_up, "sidecar.sock"), Client(state=".", patience=0.5) as client:
        for call in (client.retry("j"), client.submit(job(), again=True), client.cancel("j")):
            with pytest.raises(Unavailable):
                await call
    assert requests[:4] == ["/v1/retry", "/v1/jobs", "/v1/cancel", "/v1/cancel"]


async def test_a_wait_outlasts_the_pruning_of_events(slurm):
    slurm.fate = lambda task: FOREVER
    config = Config(backends={"hpc": {"type": "slurm", "ssh": "login"}}, retention="5s")
    async with Client(patience=None) as client:
        async with served(config):
            await client.submit(job())
            waiting = asyncio.create_task(client.wait("j"))
            await asyncio.sleep(5)
        async with Runner(config) as unheard:
            await unheard.submit_many([job("a"), job("b")])
            await asyncio.sleep(15)
        async with served(config) as runner:
            await asyncio.sleep(5)
            await runner.cancel("j")
            assert (await waiting).state == "cancelled"


async def test_a_body_that_would_take_gigabytes_is_refused_before_it_is_parsed(slurm):
    async with over_http(slurm.config()) as (_, http):
        body = io.BytesIO(b"[" + b"{}," * 5_000_000)
        assert "413 a request may have 8,000,000" in await refusal(http.post("/v1/jobs", data=body, headers=JSON))
