BEGIN TRANSACTION;
CREATE TABLE backends (
	"key" TEXT NOT NULL, 
	body BLOB NOT NULL, 
	saved_at FLOAT NOT NULL, 
	PRIMARY KEY ("key")
);
INSERT INTO "backends" VALUES('hpc',CAST('{"type":"slurm","avoid_bad_nodes":3600,"max_bad_nodes":0.2,"ssh":{"host":"login","port":null,"user":null,"key":null,"known_hosts":null,"client":"asyncssh"},"workdir":"/jobs","setup":[],"poll":0.5,"timeout":90,"max_active":1,"reject_after":3600}' AS BLOB),1.79877394849384069437e+09);
CREATE TABLE batches (
	"key" TEXT NOT NULL, 
	body BLOB NOT NULL, 
	saved_at FLOAT NOT NULL, 
	pruned INTEGER DEFAULT '0' NOT NULL, 
	PRIMARY KEY ("key")
);
INSERT INTO "batches" VALUES('20270101-80d27c7459f3',CAST('{"key":"20270101-80d27c7459f3","backend":"hpc","size":4,"folder":"/jobs/20270101-80d27c7459f3","placement":"171209f2234d88708816a8bb","request":{"memory_mb":100},"files":{"folder":"/jobs/20270101-80d27c7459f3","cwd":"/jobs/work/done-5eccfa0ebe","make_cwd":true},"external_id":"20270101-80d27c7459f3","id_prefix":"20270101-80d27c7459f3.","cursor":"queue:/jobs/queues/20270101-80d27c7459f3","bundle":{"cores":2,"memory_mb":1024,"walltime_s":3600},"released":true}' AS BLOB),1.79877395058633756633e+09,0);
INSERT INTO "batches" VALUES('20270101-80d27c7459f3-44b481d69fb9',CAST('{"key":"20270101-80d27c7459f3-44b481d69fb9","backend":"hpc","size":1,"folder":"/jobs/20270101-80d27c7459f3-44b481d69fb9","placement":"171209f2234d88708816a8bb","request":{"cores":2,"memory_mb":1024,"walltime_s":3600},"external_id":"1","cursor":"testbed","title":"bundle","serves":"/jobs/queues/20270101-80d27c7459f3","released":true}' AS BLOB),1.79877395091630792618e+09,0);
CREATE TABLE claims (
	"key" TEXT NOT NULL, 
	handler TEXT, 
	is_new BOOLEAN NOT NULL, 
	pool TEXT, 
	saved_at FLOAT NOT NULL, 
	PRIMARY KEY ("key")
);
CREATE TABLE cleanups (
	"key" TEXT NOT NULL, 
	body BLOB NOT NULL, 
	saved_at FLOAT NOT NULL, 
	PRIMARY KEY ("key")
);
CREATE TABLE counts (
	tool TEXT NOT NULL, 
	state TEXT NOT NULL, 
	jobs BIGINT NOT NULL, 
	PRIMARY KEY (tool, state)
);
INSERT INTO "counts" VALUES('','waiting',0);
INSERT INTO "counts" VALUES('','queued',1);
INSERT INTO "counts" VALUES('','running',2);
INSERT INTO "counts" VALUES('','succeeded',1);
CREATE TABLE dependencies (
	job BIGINT NOT NULL, 
	"key" TEXT NOT NULL, 
	PRIMARY KEY (job, "key")
);
CREATE TABLE events (
	id INTEGER NOT NULL, 
	time FLOAT NOT NULL, 
	body BLOB NOT NULL, 
	PRIMARY KEY (id)
);
INSERT INTO "events" VALUES(4,1.79877394824376916882e+09,CAST('[[1798773948.2437692,"done","waiting",0,null,null],[1798773948.2437692,"running","waiting",0,null,null],[1798773948.2437692,"will-fail","waiting",0,null,null],[1798773948.2437692,"queued","waiting",0,null,null]]' AS BLOB));
INSERT INTO "events" VALUES(8,1.79877395044547152514e+09,CAST('[[1798773950.445425,"done","queued",1,null,null],[1798773950.4454591,"running","queued",1,null,null],[1798773950.4454665,"will-fail","queued",1,null,null],[1798773950.4454715,"queued","queued",1,null,null]]' AS BLOB));
INSERT INTO "events" VALUES(10,1.79877395170927286143e+09,CAST('[[1798773951.7092605,"running","running",1,null,null],[1798773951.7092729,"will-fail","running",1,null,null]]' AS BLOB));
INSERT INTO "events" VALUES(11,1.79877395170964145655e+09,CAST('[[1798773951.7096415,"done","succeeded",1,null,null]]' AS BLOB));
CREATE TABLE failures (
	time FLOAT NOT NULL, 
	cause TEXT NOT NULL
);
CREATE TABLE handlers (
	"key" TEXT NOT NULL, 
	token TEXT, 
	beats BIGINT NOT NULL, 
	commits BIGINT NOT NULL, 
	body BLOB NOT NULL, 
	saved_at FLOAT NOT NULL, 
	PRIMARY KEY ("key")
);
CREATE TABLE health (
	"key" TEXT NOT NULL, 
	body BLOB NOT NULL, 
	saved_at FLOAT NOT NULL, 
	PRIMARY KEY ("key")
);
INSERT INTO "health" VALUES('hpc',CAST('{"name":"hpc","problem":null,"since":null,"needs_repair":false,"handler":null,"bad_nodes":[],"needs_login":false}' AS BLOB),1.79877394756124091151e+09);
CREATE TABLE histories (
	"key" TEXT NOT NULL, 
	body BLOB NOT NULL, 
	saved_at FLOAT NOT NULL, 
	PRIMARY KEY ("key")
);
CREATE TABLE jobs (
	id INTEGER NOT NULL, 
	name TEXT NOT NULL, 
	tool TEXT, 
	origin TEXT NOT NULL, 
	submitted_at FLOAT NOT NULL, 
	body BLOB NOT NULL, 
	array_name TEXT, 
	PRIMARY KEY (id), 
	UNIQUE (name)
);
INSERT INTO "jobs" VALUES(1,'done',NULL,'/home/me',1.79877394824376916882e+09,CAST('{"command":"true","name":"done"}' AS BLOB),NULL);
INSERT INTO "jobs" VALUES(2,'running',NULL,'/home/me',1.79877394824376916882e+09,CAST('{"command":"until [ -e /go ]; do sleep 1; done","name":"running"}' AS BLOB),NULL);
INSERT INTO "jobs" VALUES(3,'will-fail',NULL,'/home/me',1.79877394824376916882e+09,CAST('{"command":"until [ -e /go ]; do sleep 1; done; exit 3","name":"will-fail"}' AS BLOB),NULL);
INSERT INTO "jobs" VALUES(4,'queued',NULL,'/home/me',1.79877394824376916882e+09,CAST('{"command":"true","name":"queued"}' AS BLOB),NULL);
CREATE TABLE meta (
	"key" TEXT NOT NULL, 
	value TEXT NOT NULL, 
	PRIMARY KEY ("key")
);
INSERT INTO "meta" VALUES('format','6');
INSERT INTO "meta" VALUES('runner','7032d1f8358ac6a9893f4e92ec3dab75');
CREATE TABLE placements (
	"key" TEXT NOT NULL, 
	body BLOB NOT NULL, 
	saved_at FLOAT NOT NULL, 
	PRIMARY KEY ("key")
);
INSERT INTO "placements" VALUES('171209f2234d88708816a8bb',CAST('{"name":"d","backend":"hpc","rules":[{"condition":"memory_limit_reached and failures <= 3","growth":{"memory_mb":{"multiply":2}}},{"condition":"walltime_reached and failures <= 2","growth":{"walltime_s":{"multiply":2}}},{"condition":"cause in [''node_failure'', ''preempted''] and failures <= 3"},{"condition":"cause == ''transient'' and failures <= 2","delay":"30 * failures"},{"condition":"cause == ''stalled'' and failures <= 1"}],"max_attempts":20,"request":{"memory_mb":100},"lore":{},"bundle":{"cores":2,"memory_mb":1024,"walltime_s":3600}}' AS BLOB),1.79877395376241040227e+09);
CREATE TABLE requests (
	id INTEGER NOT NULL PRIMARY KEY AUTOINCREMENT, 
	body BLOB NOT NULL
);
CREATE TABLE reservations (
	"key" TEXT NOT NULL, 
	handler TEXT NOT NULL, 
	pool TEXT NOT NULL, 
	slots INTEGER NOT NULL, 
	saved_at FLOAT NOT NULL, 
	PRIMARY KEY ("key")
);
CREATE TABLE scripts (
	"key" TEXT NOT NULL, 
	body BLOB NOT NULL, 
	saved_at FLOAT NOT NULL, 
	PRIMARY KEY ("key")
);
CREATE TABLE statuses (
	id INTEGER NOT NULL, 
	state TEXT NOT NULL, 
	step TEXT NOT NULL, 
	body BLOB NOT NULL, 
	saved_at FLOAT NOT NULL, 
	PRIMARY KEY (id)
);
INSERT INTO "statuses" VALUES(1,'succeeded','rest',CAST('{"plan":{"placement":"171209f2234d88708816a8bb"},"attempts":[{"number":1,"placement":"171209f2234d88708816a8bb","request":{"memory_mb":100},"sized_by":"the request of destination ''d''","batch":"20270101-80d27c7459f3","queued_at":1798773950.4453967,"started_at":1798773951.432,"ended_at":1798773951.473,"node":"node1","bundle":"1","outcome":{"exit_code":0,"peak_memory_mb":1,"cpu_s":0.004,"unsampled_share":0.6097541970261736,"has_no_stderr":true},"diagnosis":{}}]}' AS BLOB),1.798773951713281393e+09);
INSERT INTO "statuses" VALUES(2,'running','watch',CAST('{"plan":{"placement":"171209f2234d88708816a8bb"},"attempts":[{"number":1,"placement":"171209f2234d88708816a8bb","request":{"memory_mb":100},"sized_by":"the request of destination ''d''","batch":"20270101-80d27c7459f3","index":1,"files":{"folder":"/jobs/20270101-80d27c7459f3","cwd":"/jobs/work/running-6ee3fa2541","make_cwd":true},"queued_at":1798773950.4453967,"started_at":1798773951.461,"node":"node1","bundle":"1"}]}' AS BLOB),1798773951.70945);
INSERT INTO "statuses" VALUES(3,'running','watch',CAST('{"plan":{"placement":"171209f2234d88708816a8bb"},"attempts":[{"number":1,"placement":"171209f2234d88708816a8bb","request":{"memory_mb":100},"sized_by":"the request of destination ''d''","batch":"20270101-80d27c7459f3","index":2,"files":{"folder":"/jobs/20270101-80d27c7459f3","cwd":"/jobs/work/will-fail-ee3d23d5e7","make_cwd":true},"queued_at":1798773950.4453967,"started_at":1798773951.474,"node":"node1","bundle":"1"}]}' AS BLOB),1798773951.70945);
INSERT INTO "statuses" VALUES(4,'queued','watch',CAST('{"plan":{"placement":"171209f2234d88708816a8bb"},"attempts":[{"number":1,"placement":"171209f2234d88708816a8bb","request":{"memory_mb":100},"sized_by":"the request of destination ''d''","batch":"20270101-80d27c7459f3","index":3,"files":{"folder":"/jobs/20270101-80d27c7459f3","cwd":"/jobs/work/queued-651dd59c42","make_cwd":true},"queued_at":1798773950.4453967}],"reason":"waiting for room in a bundle"}' AS BLOB),1.79877395376174449917e+09);
CREATE INDEX jobs_by_array ON jobs (array_name) WHERE array_name IS NOT NULL;
CREATE INDEX dependencies_by_key ON dependencies ("key");
CREATE INDEX statuses_by_state ON statuses (state, id);
CREATE INDEX being_submitted ON statuses (id) WHERE step = 'submit';
CREATE INDEX failures_by_time ON failures (time, cause);
CREATE INDEX claims_by_handler ON claims (handler, is_new);
CREATE INDEX claims_by_pool ON claims (pool);
DELETE FROM "sqlite_sequence";
COMMIT;
