CREATE TABLE public.backends (
    key text NOT NULL,
    body bytea NOT NULL,
    saved_at double precision NOT NULL
);
CREATE TABLE public.batches (
    key text NOT NULL,
    body bytea NOT NULL,
    saved_at double precision NOT NULL,
    pruned integer DEFAULT 0 NOT NULL
);
CREATE TABLE public.claims (
    key text NOT NULL,
    handler text,
    is_new boolean NOT NULL,
    pool text,
    saved_at double precision NOT NULL
);
CREATE TABLE public.events (
    id bigint NOT NULL,
    "time" double precision NOT NULL,
    name text NOT NULL,
    state text NOT NULL,
    attempt integer NOT NULL,
    cause text,
    reason text
);
CREATE TABLE public.handlers (
    key text NOT NULL,
    token text,
    beats bigint NOT NULL,
    commits bigint NOT NULL,
    body bytea NOT NULL,
    saved_at double precision NOT NULL
);
CREATE TABLE public.health (
    key text NOT NULL,
    body bytea NOT NULL,
    saved_at double precision NOT NULL
);
CREATE TABLE public.histories (
    key text NOT NULL,
    body bytea NOT NULL,
    saved_at double precision NOT NULL
);
CREATE TABLE public.jobs (
    id bigint NOT NULL,
    name text NOT NULL,
    tool text,
    state text NOT NULL,
    body bytea NOT NULL,
    saved_at double precision NOT NULL
);
CREATE SEQUENCE public.jobs_id_seq
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1;
ALTER SEQUENCE public.jobs_id_seq OWNED BY public.jobs.id;
CREATE TABLE public.litter (
    key text NOT NULL,
    body bytea NOT NULL,
    saved_at double precision NOT NULL
);
CREATE TABLE public.meta (
    key text NOT NULL,
    value text NOT NULL
);
CREATE TABLE public.placements (
    key text NOT NULL,
    body bytea NOT NULL,
    saved_at double precision NOT NULL
);
CREATE TABLE public.requests (
    id bigint NOT NULL,
    body bytea NOT NULL
);
CREATE SEQUENCE public.requests_id_seq
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1;
ALTER SEQUENCE public.requests_id_seq OWNED BY public.requests.id;
CREATE TABLE public.reservations (
    key text NOT NULL,
    handler text NOT NULL,
    pool text NOT NULL,
    slots integer NOT NULL,
    saved_at double precision NOT NULL
);
ALTER TABLE ONLY public.jobs ALTER COLUMN id SET DEFAULT nextval('public.jobs_id_seq'::regclass);
ALTER TABLE ONLY public.requests ALTER COLUMN id SET DEFAULT nextval('public.requests_id_seq'::regclass);
INSERT INTO public.backends VALUES ('hpc', convert_to('{"type":"slurm","ssh":{"host":"login","port":null,"user":null,"key":null,"known_hosts":null},"workdir":"/jobs","setup":[],"poll":10.0,"timeout":90,"max_active":3}', 'UTF8'), 1800000000);
INSERT INTO public.batches VALUES ('20261229-b1ec2e2b9141', convert_to('{"key":"20261229-b1ec2e2b9141","backend":"hpc","size":3,"folder":"/jobs/20261229-b1ec2e2b9141","placement":"a34aaf3e736fa7af14355bc1","request":{"memory_mb":1024},"external_id":"101","released":true}', 'UTF8'), 1800000000.04, 0);
INSERT INTO public.batches VALUES ('20261229-f62493f6451c', convert_to('{"key":"20261229-f62493f6451c","backend":"hpc","size":1,"folder":"/jobs/20261229-f62493f6451c","placement":"a34aaf3e736fa7af14355bc1","request":{"memory_mb":2048},"external_id":"102","released":true,"ended":true}', 'UTF8'), 1800000021.06, 0);
INSERT INTO public.batches VALUES ('20261229-076ca0c500ae', convert_to('{"key":"20261229-076ca0c500ae","backend":"hpc","size":2,"folder":"/jobs/20261229-076ca0c500ae","placement":"a34aaf3e736fa7af14355bc1","request":{"memory_mb":1024},"external_id":"103"}', 'UTF8'), 1800000040.01, 0);
INSERT INTO public.claims VALUES ('running', NULL, false, 'hpc', 1800000000.02);
INSERT INTO public.claims VALUES ('waiting', NULL, false, NULL, 1800000040);
INSERT INTO public.claims VALUES ('held-0', NULL, false, 'hpc', 1800000040);
INSERT INTO public.claims VALUES ('held-1', NULL, false, 'hpc', 1800000040);
INSERT INTO public.events VALUES (1, 1800000000, 'grown', 'waiting', 0, NULL, NULL);
INSERT INTO public.events VALUES (2, 1800000000, 'running', 'waiting', 0, NULL, NULL);
INSERT INTO public.events VALUES (3, 1800000000, 'paused', 'waiting', 0, NULL, NULL);
INSERT INTO public.events VALUES (4, 1800000000.03, 'grown', 'queued', 1, NULL, NULL);
INSERT INTO public.events VALUES (5, 1800000000.03, 'running', 'queued', 1, NULL, NULL);
INSERT INTO public.events VALUES (6, 1800000000.03, 'paused', 'queued', 1, NULL, NULL);
INSERT INTO public.events VALUES (7, 1800000001.05, 'grown', 'running', 1, NULL, NULL);
INSERT INTO public.events VALUES (8, 1800000001.05, 'running', 'running', 1, NULL, NULL);
INSERT INTO public.events VALUES (9, 1800000001.05, 'paused', 'running', 1, NULL, NULL);
INSERT INTO public.events VALUES (10, 1800000011.07, 'grown', 'waiting', 1, 'memory', 'attempt 1 ran out of memory at 1G; trying again with memory 2G');
INSERT INTO public.events VALUES (11, 1800000011.08, 'grown', 'queued', 2, NULL, NULL);
INSERT INTO public.events VALUES (12, 1800000011.08, 'paused', 'paused', 1, 'error', 'attempt 1 failed with an error (exit code 3)');
INSERT INTO public.events VALUES (13, 1800000021.06, 'grown', 'succeeded', 2, NULL, NULL);
INSERT INTO public.events VALUES (14, 1800000040, 'held-0', 'waiting', 0, NULL, NULL);
INSERT INTO public.events VALUES (15, 1800000040, 'held-1', 'waiting', 0, NULL, NULL);
INSERT INTO public.events VALUES (16, 1800000040, 'waiting', 'waiting', 0, NULL, NULL);
INSERT INTO public.events VALUES (17, 1800000040.01, 'held-0', 'queued', 1, NULL, NULL);
INSERT INTO public.events VALUES (18, 1800000040.01, 'held-1', 'queued', 1, NULL, NULL);
INSERT INTO public.handlers VALUES ('main', NULL, 116, 19, convert_to('{"name":"main","host":"login","folder":"/state","backends":{"hpc":"slurm"},"destinations":["d"]}', 'UTF8'), 1800000045);
INSERT INTO public.histories VALUES ('bwa', convert_to('{"successes":1,"strikes":{"1024":["grown"]}}', 'UTF8'), 1800000021.06);
INSERT INTO public.jobs VALUES (3, 'paused', 'bwa', 'paused', convert_to('{"name":"paused","spec":{"command":"true","name":"paused","tool":"bwa","labels":{"sample":"é"}},"origin":"/","submitted_at":1800000000.0,"state":"paused","step":"rest","plan":{"placement":"a34aaf3e736fa7af14355bc1"},"reason":"attempt 1 failed with an error (exit code 3)","attempts":[{"number":1,"placement":"a34aaf3e736fa7af14355bc1","request":{"memory_mb":1024},"asked":{},"sized_by":"the request of destination ''d''","handler":"main","batch":"20261229-b1ec2e2b9141","index":2,"files":{"folder":"/jobs/20261229-b1ec2e2b9141","cwd":"/jobs/work/paused-bd2e32f121","make_cwd":true},"external_id":"101_2","queued_at":1800000000.03,"started_at":1800000000,"ended_at":1800000005,"node":"node1","outcome":{"exit_code":3,"peak_memory_mb":50,"unsampled_share":1.0,"granted":{"memory_mb":1024,"walltime_s":3600}},"diagnosis":{"cause":"error","certainty":"certain","evidence":[{"source":"sacct","text":"job 101_2 FAILED"}]},"decision":{"action":"pause","rule":"exit_code == 3","changes":{},"notes":[]}}],"handler":"main"}', 'UTF8'), 1800000011.08);
INSERT INTO public.jobs VALUES (2, 'running', 'bwa', 'running', convert_to('{"name":"running","spec":{"command":"true","name":"running","tool":"bwa","labels":{"sample":"é"}},"origin":"/","submitted_at":1800000000.0,"state":"running","step":"watch","plan":{"placement":"a34aaf3e736fa7af14355bc1"},"attempts":[{"number":1,"placement":"a34aaf3e736fa7af14355bc1","request":{"memory_mb":1024},"asked":{},"sized_by":"the request of destination ''d''","handler":"main","batch":"20261229-b1ec2e2b9141","index":1,"files":{"folder":"/jobs/20261229-b1ec2e2b9141","cwd":"/jobs/work/running-1807ee8b31","make_cwd":true},"external_id":"101_1","queued_at":1800000000.03,"started_at":1800000000,"node":"node1"}],"handler":"main"}', 'UTF8'), 1800000001.05);
INSERT INTO public.jobs VALUES (1, 'grown', 'bwa', 'succeeded', convert_to('{"name":"grown","spec":{"command":"true","name":"grown","tool":"bwa","labels":{"sample":"é"}},"origin":"/","submitted_at":1800000000.0,"state":"succeeded","step":"rest","plan":{"after":1,"rule":0,"grown":{"memory_mb":2048},"placement":"a34aaf3e736fa7af14355bc1"},"attempts":[{"number":1,"placement":"a34aaf3e736fa7af14355bc1","request":{"memory_mb":1024},"asked":{},"sized_by":"the request of destination ''d''","handler":"main","batch":"20261229-b1ec2e2b9141","files":{"folder":"/jobs/20261229-b1ec2e2b9141","cwd":"/jobs/work/grown-89ba524184","make_cwd":true},"external_id":"101_0","queued_at":1800000000.03,"started_at":1800000000,"ended_at":1800000005,"node":"node1","outcome":{"cause":"memory","exit_code":137,"peak_memory_mb":50,"unsampled_share":1.0,"granted":{"memory_mb":1024,"walltime_s":3600}},"diagnosis":{"cause":"memory","certainty":"certain","evidence":[{"source":"sacct","text":"job 101_0 OUT_OF_MEMORY"}]},"decision":{"action":"retry","rule":"memory_limit_reached","changes":{"memory_mb":{"from":1024,"to":2048}},"notes":[]}},{"number":2,"placement":"a34aaf3e736fa7af14355bc1","request":{"memory_mb":2048},"asked":{},"sized_by":"the rule''s growth after attempt 1","handler":"main","batch":"20261229-f62493f6451c","files":{"folder":"/jobs/20261229-f62493f6451c","cwd":"/jobs/work/grown-89ba524184","make_cwd":true},"external_id":"102","queued_at":1800000011.08,"started_at":1800000011,"ended_at":1800000016,"node":"node1","outcome":{"exit_code":0,"peak_memory_mb":50,"unsampled_share":1.0,"granted":{"memory_mb":2048,"walltime_s":3600}},"diagnosis":{"cause":null,"certainty":null,"evidence":[]}}],"handler":"main"}', 'UTF8'), 1800000021.06);
INSERT INTO public.jobs VALUES (22, 'waiting', NULL, 'waiting', convert_to('{"name":"waiting","spec":{"command":"true","name":"waiting"},"origin":"/","submitted_at":1800000040.0,"state":"waiting","step":"dispatch","plan":{"placement":"a34aaf3e736fa7af14355bc1"},"handler":"main"}', 'UTF8'), 1800000040);
INSERT INTO public.jobs VALUES (20, 'held-0', NULL, 'queued', convert_to('{"name":"held-0","spec":{"command":"true","name":"held-0"},"origin":"/","submitted_at":1800000040.0,"state":"queued","step":"watch","plan":{"placement":"a34aaf3e736fa7af14355bc1"},"attempts":[{"number":1,"placement":"a34aaf3e736fa7af14355bc1","request":{"memory_mb":1024},"asked":{},"sized_by":"the request of destination ''d''","handler":"main","batch":"20261229-076ca0c500ae","files":{"folder":"/jobs/20261229-076ca0c500ae","cwd":"/jobs/work/held-0-42f966c384","make_cwd":true},"external_id":"103_0","queued_at":1800000040.01}],"handler":"main"}', 'UTF8'), 1800000040.01);
INSERT INTO public.jobs VALUES (21, 'held-1', NULL, 'queued', convert_to('{"name":"held-1","spec":{"command":"true","name":"held-1"},"origin":"/","submitted_at":1800000040.0,"state":"queued","step":"watch","plan":{"placement":"a34aaf3e736fa7af14355bc1"},"attempts":[{"number":1,"placement":"a34aaf3e736fa7af14355bc1","request":{"memory_mb":1024},"asked":{},"sized_by":"the request of destination ''d''","handler":"main","batch":"20261229-076ca0c500ae","index":1,"files":{"folder":"/jobs/20261229-076ca0c500ae","cwd":"/jobs/work/held-1-51df548978","make_cwd":true},"external_id":"103_1","queued_at":1800000040.01}],"handler":"main"}', 'UTF8'), 1800000040.01);
INSERT INTO public.meta VALUES ('format', '2');
INSERT INTO public.placements VALUES ('a34aaf3e736fa7af14355bc1', convert_to('{"name":"d","backend":"hpc","rules":[{"condition":"memory_limit_reached","jitter":0.0,"growth":{"memory_mb":{"multiply":2.0}}},{"condition":"exit_code == 3","action":"pause","jitter":0.0}],"max_attempts":20,"request":{"memory_mb":1024},"limits":{},"lore":{}}', 'UTF8'), 1800000040.01);
SELECT pg_catalog.setval('public.jobs_id_seq', 26, true);
SELECT pg_catalog.setval('public.requests_id_seq', 1, false);
ALTER TABLE ONLY public.backends
    ADD CONSTRAINT backends_pkey PRIMARY KEY (key);
ALTER TABLE ONLY public.batches
    ADD CONSTRAINT batches_pkey PRIMARY KEY (key);
ALTER TABLE ONLY public.claims
    ADD CONSTRAINT claims_pkey PRIMARY KEY (key);
ALTER TABLE ONLY public.events
    ADD CONSTRAINT events_pkey PRIMARY KEY (id);
ALTER TABLE ONLY public.handlers
    ADD CONSTRAINT handlers_pkey PRIMARY KEY (key);
ALTER TABLE ONLY public.health
    ADD CONSTRAINT health_pkey PRIMARY KEY (key);
ALTER TABLE ONLY public.histories
    ADD CONSTRAINT histories_pkey PRIMARY KEY (key);
ALTER TABLE ONLY public.jobs
    ADD CONSTRAINT jobs_name_key UNIQUE (name);
ALTER TABLE ONLY public.jobs
    ADD CONSTRAINT jobs_pkey PRIMARY KEY (id);
ALTER TABLE ONLY public.litter
    ADD CONSTRAINT litter_pkey PRIMARY KEY (key);
ALTER TABLE ONLY public.meta
    ADD CONSTRAINT meta_pkey PRIMARY KEY (key);
ALTER TABLE ONLY public.placements
    ADD CONSTRAINT placements_pkey PRIMARY KEY (key);
ALTER TABLE ONLY public.requests
    ADD CONSTRAINT requests_pkey PRIMARY KEY (id);
ALTER TABLE ONLY public.reservations
    ADD CONSTRAINT reservations_pkey PRIMARY KEY (key);
CREATE INDEX claims_by_handler ON public.claims USING btree (handler, is_new);
CREATE INDEX claims_by_pool ON public.claims USING btree (pool);
CREATE INDEX failures ON public.events USING btree ("time", cause) WHERE (cause IS NOT NULL);
CREATE INDEX jobs_by_state ON public.jobs USING btree (state);
