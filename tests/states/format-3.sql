BEGIN TRANSACTION;
CREATE TABLE backends (
	"key" TEXT NOT NULL, 
	body BLOB NOT NULL, 
	saved_at FLOAT NOT NULL, 
	PRIMARY KEY ("key")
);
INSERT INTO "backends" VALUES('hpc',CAST('{"type":"slurm","ssh":{"host":"login","port":null,"user":null,"key":null,"known_hosts":null},"workdir":"/jobs","setup":[],"poll":10.0,"timeout":90,"max_active":5000,"reject_after":3600}' AS BLOB),1800000000.0);
CREATE TABLE batches (
	"key" TEXT NOT NULL, 
	body BLOB NOT NULL, 
	saved_at FLOAT NOT NULL, 
	pruned INTEGER DEFAULT '0' NOT NULL, 
	PRIMARY KEY ("key")
);
INSERT INTO "batches" VALUES('20270115-02acdbd86872',CAST('{"key":"20270115-02acdbd86872","backend":"hpc","size":6,"folder":"/jobs/20270115-02acdbd86872","placement":"10ae3238536c478593d4e5da","request":{"memory_mb":1024},"files":{"folder":"/jobs/20270115-02acdbd86872","cwd":"/jobs/work/grown-89ba524184","make_cwd":true},"external_id":"101","id_prefix":"101_","cursor":"one","released":true}' AS BLOB),1800000000.04,0);
INSERT INTO "batches" VALUES('20270115-438a10107bfa',CAST('{"key":"20270115-438a10107bfa","backend":"hpc","size":1,"folder":"/jobs/20270115-438a10107bfa","placement":"10ae3238536c478593d4e5da","request":{"memory_mb":2048},"files":{"folder":"/jobs/20270115-438a10107bfa","cwd":"/jobs/work/grown-89ba524184","make_cwd":true},"external_id":"102","cursor":"one","released":true,"ended":true}' AS BLOB),1800000021.06,0);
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
INSERT INTO "counts" VALUES('bwa','waiting',1);
INSERT INTO "counts" VALUES('bwa','queued',0);
INSERT INTO "counts" VALUES('bwa','running',1);
INSERT INTO "counts" VALUES('bwa','failed',1);
INSERT INTO "counts" VALUES('bwa','paused',1);
INSERT INTO "counts" VALUES('bwa','succeeded',1);
INSERT INTO "counts" VALUES('bwa','cancelled',1);
CREATE TABLE events (
	id INTEGER NOT NULL, 
	time FLOAT NOT NULL, 
	body BLOB NOT NULL, 
	PRIMARY KEY (id)
);
INSERT INTO "events" VALUES(6,1800000000.0,CAST('[[1800000000.0,"grown","waiting",0,null,null],[1800000000.0,"running","waiting",0,null,null],[1800000000.0,"cancelled","waiting",0,null,null],[1800000000.0,"paused","waiting",0,null,null],[1800000000.0,"delayed","waiting",0,null,null],[1800000000.0,"failed","waiting",0,null,null]]' AS BLOB));
INSERT INTO "events" VALUES(12,1800000000.03,CAST('[[1800000000.03,"grown","queued",1,null,null],[1800000000.03,"running","queued",1,null,null],[1800000000.03,"cancelled","queued",1,null,null],[1800000000.03,"paused","queued",1,null,null],[1800000000.03,"delayed","queued",1,null,null],[1800000000.03,"failed","queued",1,null,null]]' AS BLOB));
INSERT INTO "events" VALUES(18,1800000001.05,CAST('[[1800000001.05,"grown","running",1,null,null],[1800000001.05,"running","running",1,null,null],[1800000001.05,"cancelled","running",1,null,null],[1800000001.05,"paused","running",1,null,null],[1800000001.05,"delayed","running",1,null,null],[1800000001.05,"failed","running",1,null,null]]' AS BLOB));
INSERT INTO "events" VALUES(19,1800000011.07,CAST('[[1800000011.07,"grown","waiting",1,"memory","attempt 1 ran out of memory at 1G; trying again with memory 2G"]]' AS BLOB));
INSERT INTO "events" VALUES(20,1800000011.08,CAST('[[1800000011.08,"grown","queued",2,null,null]]' AS BLOB));
INSERT INTO "events" VALUES(22,1800000011.08,CAST('[[1800000011.08,"failed","failed",1,"error","attempt 1 failed with an error (exit code 1)"],[1800000011.08,"delayed","waiting",1,"error","attempt 1 failed with an error (exit code 4); trying again after 1h"]]' AS BLOB));
INSERT INTO "events" VALUES(23,1800000011.08,CAST('[[1800000011.08,"paused","paused",1,"error","attempt 1 failed with an error (exit code 3)"]]' AS BLOB));
INSERT INTO "events" VALUES(24,1800000021.06,CAST('[[1800000021.06,"grown","succeeded",2,null,null]]' AS BLOB));
INSERT INTO "events" VALUES(25,1800000060.04,CAST('[[1800000060.04,"cancelled","cancelled",1,"cancelled",null]]' AS BLOB));
CREATE TABLE failures (
	time FLOAT NOT NULL, 
	cause TEXT NOT NULL
);
INSERT INTO "failures" VALUES(1800000005.0,'memory');
INSERT INTO "failures" VALUES(1800000005.0,'error');
INSERT INTO "failures" VALUES(1800000005.0,'error');
INSERT INTO "failures" VALUES(1800000005.0,'error');
INSERT INTO "failures" VALUES(1800000060.0,'cancelled');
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
INSERT INTO "health" VALUES('hpc',CAST('{"name":"hpc","problem":null,"since":null,"needs_repair":false,"handler":null}' AS BLOB),1800000000.0);
CREATE TABLE histories (
	"key" TEXT NOT NULL, 
	body BLOB NOT NULL, 
	saved_at FLOAT NOT NULL, 
	PRIMARY KEY ("key")
);
INSERT INTO "histories" VALUES('bwa',CAST('{"successes":1,"strikes":{"1024":["grown"]}}' AS BLOB),1800000060.04);
CREATE TABLE jobs (
	id INTEGER NOT NULL, 
	name TEXT NOT NULL, 
	tool TEXT, 
	origin TEXT NOT NULL, 
	submitted_at FLOAT NOT NULL, 
	body BLOB NOT NULL, 
	PRIMARY KEY (id), 
	UNIQUE (name)
);
INSERT INTO "jobs" VALUES(1,'grown','bwa','/',1800000000.0,CAST('{"command":"true","name":"grown","tool":"bwa","env":{"A":"1"},"labels":{"sample":"é"}}' AS BLOB));
INSERT INTO "jobs" VALUES(2,'running','bwa','/',1800000000.0,CAST('{"command":"true","name":"running","tool":"bwa","env":{"A":"1"},"labels":{"sample":"é"}}' AS BLOB));
INSERT INTO "jobs" VALUES(3,'cancelled','bwa','/',1800000000.0,CAST('{"command":"true","name":"cancelled","tool":"bwa","env":{"A":"1"},"labels":{"sample":"é"}}' AS BLOB));
INSERT INTO "jobs" VALUES(4,'paused','bwa','/',1800000000.0,CAST('{"command":"true","name":"paused","tool":"bwa","env":{"A":"1"},"labels":{"sample":"é"}}' AS BLOB));
INSERT INTO "jobs" VALUES(5,'delayed','bwa','/',1800000000.0,CAST('{"command":"true","name":"delayed","tool":"bwa","env":{"A":"1"},"labels":{"sample":"é"}}' AS BLOB));
INSERT INTO "jobs" VALUES(6,'failed','bwa','/',1800000000.0,CAST('{"command":"true","name":"failed","tool":"bwa","env":{"A":"1"},"labels":{"sample":"é"}}' AS BLOB));
CREATE TABLE meta (
	"key" TEXT NOT NULL, 
	value TEXT NOT NULL, 
	PRIMARY KEY ("key")
);
INSERT INTO "meta" VALUES('format','3');
INSERT INTO "meta" VALUES('runner','1759bbffc9459a577a3f6eafd432058e');
CREATE TABLE placements (
	"key" TEXT NOT NULL, 
	body BLOB NOT NULL, 
	saved_at FLOAT NOT NULL, 
	PRIMARY KEY ("key")
);
INSERT INTO "placements" VALUES('10ae3238536c478593d4e5da',CAST('{"name":"d","backend":"hpc","rules":[{"condition":"memory_limit_reached","jitter":0.0,"growth":{"memory_mb":{"multiply":2.0}}},{"condition":"exit_code == 3","action":"pause","jitter":0.0},{"condition":"exit_code == 4","delay":"3600.0","jitter":0.0}],"max_attempts":20,"request":{"memory_mb":1024},"lore":{}}' AS BLOB),1800000060.04);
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
CREATE TABLE statuses (
	id INTEGER NOT NULL, 
	state TEXT NOT NULL, 
	step TEXT NOT NULL, 
	body BLOB NOT NULL, 
	saved_at FLOAT NOT NULL, 
	PRIMARY KEY (id)
);
INSERT INTO "statuses" VALUES(1,'succeeded','rest',CAST('{"plan":{"after":1,"rule":0,"grown":{"memory_mb":2048},"placement":"10ae3238536c478593d4e5da"},"attempts":[{"number":1,"placement":"10ae3238536c478593d4e5da","request":{"memory_mb":1024},"sized_by":"the request of destination ''d''","batch":"20270115-02acdbd86872","queued_at":1800000000.03,"started_at":1800000000,"ended_at":1800000005,"node":"node1","outcome":{"cause":"memory","exit_code":137,"peak_memory_mb":50,"unsampled_share":1.0,"granted":{"memory_mb":1024,"walltime_s":3600}},"diagnosis":{"cause":"memory","certainty":"certain","evidence":[{"source":"sacct","text":"job 101_0 OUT_OF_MEMORY"}]},"decision":{"action":"retry","rule":"memory_limit_reached","changes":{"memory_mb":{"from":1024,"to":2048}},"notes":[]}},{"number":2,"placement":"10ae3238536c478593d4e5da","request":{"memory_mb":2048},"sized_by":"the rule''s growth after attempt 1","batch":"20270115-438a10107bfa","queued_at":1800000011.08,"started_at":1800000011,"ended_at":1800000016,"node":"node1","outcome":{"exit_code":0,"peak_memory_mb":50,"unsampled_share":1.0,"granted":{"memory_mb":2048,"walltime_s":3600}},"diagnosis":{"cause":null,"certainty":null,"evidence":[]}}]}' AS BLOB),1800000021.06);
INSERT INTO "statuses" VALUES(2,'running','watch',CAST('{"plan":{"placement":"10ae3238536c478593d4e5da"},"attempts":[{"number":1,"placement":"10ae3238536c478593d4e5da","request":{"memory_mb":1024},"sized_by":"the request of destination ''d''","batch":"20270115-02acdbd86872","index":1,"files":{"folder":"/jobs/20270115-02acdbd86872","cwd":"/jobs/work/running-1807ee8b31","make_cwd":true},"queued_at":1800000000.03,"started_at":1800000000,"node":"node1"}]}' AS BLOB),1800000001.05);
INSERT INTO "statuses" VALUES(3,'cancelled','rest',CAST('{"plan":{"placement":"10ae3238536c478593d4e5da"},"attempts":[{"number":1,"placement":"10ae3238536c478593d4e5da","request":{"memory_mb":1024},"sized_by":"the request of destination ''d''","batch":"20270115-02acdbd86872","index":2,"files":{"folder":"/jobs/20270115-02acdbd86872","cwd":"/jobs/work/cancelled-378ddcc0db","make_cwd":true},"queued_at":1800000000.03,"started_at":1800000000,"ended_at":1800000060,"node":"node1","outcome":{"cause":"cancelled","exit_code":143,"peak_memory_mb":50,"unsampled_share":0.5,"granted":{"memory_mb":1024,"walltime_s":3600}},"diagnosis":{"cause":"cancelled","certainty":"certain","evidence":[{"source":"asyncrunner","text":"cancelled on request"}]}}]}' AS BLOB),1800000060.04);
INSERT INTO "statuses" VALUES(4,'paused','rest',CAST('{"plan":{"placement":"10ae3238536c478593d4e5da"},"attempts":[{"number":1,"placement":"10ae3238536c478593d4e5da","request":{"memory_mb":1024},"sized_by":"the request of destination ''d''","batch":"20270115-02acdbd86872","index":3,"files":{"folder":"/jobs/20270115-02acdbd86872","cwd":"/jobs/work/paused-bd2e32f121","make_cwd":true},"queued_at":1800000000.03,"started_at":1800000000,"ended_at":1800000005,"node":"node1","outcome":{"exit_code":3,"peak_memory_mb":50,"unsampled_share":1.0,"granted":{"memory_mb":1024,"walltime_s":3600}},"diagnosis":{"cause":"error","certainty":"certain","evidence":[{"source":"sacct","text":"job 101_3 FAILED"}]},"decision":{"action":"pause","rule":"exit_code == 3","changes":{},"notes":[]}}],"reason":"attempt 1 failed with an error (exit code 3)"}' AS BLOB),1800000011.08);
INSERT INTO "statuses" VALUES(5,'waiting','resolve',CAST('{"plan":{"after":1,"rule":2,"grown":{},"not_before":1800003611.08,"delay":3600.0,"placement":"10ae3238536c478593d4e5da"},"attempts":[{"number":1,"placement":"10ae3238536c478593d4e5da","request":{"memory_mb":1024},"sized_by":"the request of destination ''d''","batch":"20270115-02acdbd86872","index":4,"files":{"folder":"/jobs/20270115-02acdbd86872","cwd":"/jobs/work/delayed-cb7b1bead3","make_cwd":true},"queued_at":1800000000.03,"started_at":1800000000,"ended_at":1800000005,"node":"node1","outcome":{"exit_code":4,"peak_memory_mb":50,"unsampled_share":1.0,"granted":{"memory_mb":1024,"walltime_s":3600}},"diagnosis":{"cause":"error","certainty":"certain","evidence":[{"source":"sacct","text":"job 101_4 FAILED"}]},"decision":{"action":"retry","rule":"exit_code == 4","changes":{"delay_s":3600.0},"notes":[]}}],"reason":"attempt 1 failed with an error (exit code 4); trying again after 1h"}' AS BLOB),1800000011.08);
INSERT INTO "statuses" VALUES(6,'failed','rest',CAST('{"plan":{"placement":"10ae3238536c478593d4e5da"},"attempts":[{"number":1,"placement":"10ae3238536c478593d4e5da","request":{"memory_mb":1024},"sized_by":"the request of destination ''d''","batch":"20270115-02acdbd86872","index":5,"files":{"folder":"/jobs/20270115-02acdbd86872","cwd":"/jobs/work/failed-b61cd09f8d","make_cwd":true},"queued_at":1800000000.03,"started_at":1800000000,"ended_at":1800000005,"node":"node1","outcome":{"exit_code":1,"peak_memory_mb":50,"unsampled_share":1.0,"granted":{"memory_mb":1024,"walltime_s":3600}},"diagnosis":{"cause":"error","certainty":"certain","evidence":[{"source":"sacct","text":"job 101_5 FAILED"},{"source":"stderr","text":"no such sample"}]},"decision":{"action":"fail","rule":null,"changes":{},"notes":[]}}],"reason":"attempt 1 failed with an error (exit code 1)"}' AS BLOB),1800000011.08);
CREATE INDEX statuses_by_state ON statuses (state, id);
CREATE INDEX being_submitted ON statuses (id) WHERE step = 'submit';
CREATE INDEX failures_by_time ON failures (time, cause);
CREATE INDEX claims_by_handler ON claims (handler, is_new);
CREATE INDEX claims_by_pool ON claims (pool);
DELETE FROM "sqlite_sequence";
COMMIT;
