BEGIN TRANSACTION;
CREATE TABLE backends (
	"key" TEXT NOT NULL, 
	body BLOB NOT NULL, 
	saved_at FLOAT NOT NULL, 
	PRIMARY KEY ("key")
);
INSERT INTO "backends" VALUES('hpc',CAST('{"type":"slurm","avoid_bad_nodes":3600,"max_bad_nodes":0.2,"ssh":{"host":"login","port":null,"user":null,"key":null,"known_hosts":null,"client":"openssh"},"workdir":"/jobs","setup":[],"poll":10.0,"timeout":90,"max_active":5000,"reject_after":3600}' AS BLOB),1800000000.0);
CREATE TABLE batches (
	"key" TEXT NOT NULL, 
	body BLOB NOT NULL, 
	saved_at FLOAT NOT NULL, 
	pruned INTEGER DEFAULT '0' NOT NULL, 
	PRIMARY KEY ("key")
);
INSERT INTO "batches" VALUES('20270115-7263b488dffc',CAST('{"key":"20270115-7263b488dffc","backend":"hpc","size":1,"folder":"/jobs/20270115-7263b488dffc","placement":"ef9cfb0856ea1065ff22e602","request":{"memory_mb":1024,"walltime_s":3600},"files":{"folder":"/jobs/20270115-7263b488dffc","cwd":"/jobs/work/running-1807ee8b31","make_cwd":true},"external_id":"101","cursor":"one","released":true}' AS BLOB),1800000000.04,0);
INSERT INTO "batches" VALUES('20270115-714a6d1b3ae0',CAST('{"key":"20270115-714a6d1b3ae0","backend":"hpc","size":1,"folder":"/jobs/20270115-714a6d1b3ae0","placement":"c4fda73ef18fbdc7395864b7","request":{"memory_mb":1024},"files":{"folder":"/jobs/20270115-714a6d1b3ae0","cwd":"/jobs/work/failed-ccf444068b","make_cwd":true},"external_id":"103","cursor":"one","released":true,"ended":true}' AS BLOB),1800000011.07,0);
INSERT INTO "batches" VALUES('20270115-e468a21a2c24',CAST('{"key":"20270115-e468a21a2c24","backend":"hpc","size":1,"folder":"/jobs/20270115-e468a21a2c24","placement":"c4fda73ef18fbdc7395864b7","request":{"memory_mb":1024},"files":{"folder":"/jobs/20270115-e468a21a2c24","cwd":"/jobs/work/transient-2c19c6d817","make_cwd":true},"external_id":"102","cursor":"one","title":"t","released":true,"ended":true}' AS BLOB),1800000011.07,0);
INSERT INTO "batches" VALUES('20270115-ef2c5d05d8c8',CAST('{"key":"20270115-ef2c5d05d8c8","backend":"hpc","size":1,"folder":"/jobs/20270115-ef2c5d05d8c8","placement":"c4fda73ef18fbdc7395864b7","request":{"memory_mb":1024},"files":{"folder":"/jobs/20270115-ef2c5d05d8c8","cwd":"/jobs/work/transient-2c19c6d817","make_cwd":true},"external_id":"104","cursor":"one","title":"t","failed_on":["node1"],"released":true,"ended":true}' AS BLOB),1800000151.06,0);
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
INSERT INTO "counts" VALUES('','waiting',2);
INSERT INTO "counts" VALUES('','queued',0);
INSERT INTO "counts" VALUES('','running',1);
INSERT INTO "counts" VALUES('t','waiting',0);
INSERT INTO "counts" VALUES('t','queued',0);
INSERT INTO "counts" VALUES('','failed',1);
INSERT INTO "counts" VALUES('','paused',2);
INSERT INTO "counts" VALUES('t','running',0);
INSERT INTO "counts" VALUES('t','succeeded',1);
CREATE TABLE dependencies (
	job BIGINT NOT NULL, 
	"key" TEXT NOT NULL, 
	PRIMARY KEY (job, "key")
);
INSERT INTO "dependencies" VALUES(4,'failed');
INSERT INTO "dependencies" VALUES(5,'running');
INSERT INTO "dependencies" VALUES(6,'running');
INSERT INTO "dependencies" VALUES(7,'blocked');
CREATE TABLE events (
	id INTEGER NOT NULL, 
	time FLOAT NOT NULL, 
	body BLOB NOT NULL, 
	PRIMARY KEY (id)
);
INSERT INTO "events" VALUES(1,1800000000.0,CAST('[[1800000000.0,"running","waiting",0,null,null]]' AS BLOB));
INSERT INTO "events" VALUES(2,1800000000.03,CAST('[[1800000000.03,"running","queued",1,null,null]]' AS BLOB));
INSERT INTO "events" VALUES(3,1800000001.05,CAST('[[1800000001.05,"running","running",1,null,null]]' AS BLOB));
INSERT INTO "events" VALUES(9,1800000001.06,CAST('[[1800000001.06,"transient","waiting",0,null,null],[1800000001.06,"failed","waiting",0,null,null],[1800000001.06,"blocked","waiting",0,null,"waiting for failed"],[1800000001.06,"a_1","waiting",0,null,"waiting for running"],[1800000001.06,"a_2","waiting",0,null,"waiting for running"],[1800000001.06,"bundled","waiting",0,null,"waiting for blocked"]]' AS BLOB));
INSERT INTO "events" VALUES(11,1800000001.072,CAST('[[1800000001.072,"transient","queued",1,null,null],[1800000001.072,"failed","queued",1,null,null]]' AS BLOB));
INSERT INTO "events" VALUES(12,1800000011.08,CAST('[[1800000011.08,"transient","waiting",1,"transient","attempt 1 probably met a transient fault: cat: x: Stale file handle; trying again after 30s"]]' AS BLOB));
INSERT INTO "events" VALUES(13,1800000031.08,CAST('[[1800000031.08,"failed","failed",1,"error","attempt 1 ended with exit code 1: no such sample"]]' AS BLOB));
INSERT INTO "events" VALUES(14,1800000031.08,CAST('[[1800000031.08,"blocked","paused",0,null,"failed has failed; this goes on once that is retried"]]' AS BLOB));
INSERT INTO "events" VALUES(15,1800000031.08,CAST('[[1800000031.08,"bundled","paused",0,null,"blocked is paused; this goes on once that is retried"]]' AS BLOB));
INSERT INTO "events" VALUES(16,1800000041.1,CAST('[[1800000041.1,"transient","queued",2,null,null]]' AS BLOB));
INSERT INTO "events" VALUES(17,1800000051.05,CAST('[[1800000051.05,"transient","running",2,null,null]]' AS BLOB));
INSERT INTO "events" VALUES(18,1800000151.06,CAST('[[1800000151.06,"transient","succeeded",2,null,null]]' AS BLOB));
CREATE TABLE failures (
	time FLOAT NOT NULL, 
	cause TEXT NOT NULL
);
INSERT INTO "failures" VALUES(1800000006.0,'transient');
INSERT INTO "failures" VALUES(1800000006.0,'error');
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
INSERT INTO "health" VALUES('hpc',CAST('{"name":"hpc","problem":null,"since":null,"needs_repair":false,"handler":null,"bad_nodes":[],"needs_login":false}' AS BLOB),1800000000.0);
CREATE TABLE histories (
	"key" TEXT NOT NULL, 
	body BLOB NOT NULL, 
	saved_at FLOAT NOT NULL, 
	PRIMARY KEY ("key")
);
INSERT INTO "histories" VALUES('t',CAST('{"successes":1,"peaks":[300],"since_level":[429]}' AS BLOB),1800000151.06);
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
INSERT INTO "jobs" VALUES(1,'running',NULL,'/home/me',1800000000.0,CAST('{"command":"true","name":"running","walltime":"1h","outputs":["out"],"stall":"30m","checkpoint":"USR1@2m"}' AS BLOB),NULL);
INSERT INTO "jobs" VALUES(2,'transient','t','/home/me',1800000001.06,CAST('{"command":"true","name":"transient","tool":"t"}' AS BLOB),NULL);
INSERT INTO "jobs" VALUES(3,'failed',NULL,'/home/me',1800000001.06,CAST('{"command":"true","name":"failed"}' AS BLOB),NULL);
INSERT INTO "jobs" VALUES(4,'blocked',NULL,'/home/me',1800000001.06,CAST('{"command":"true","name":"blocked","after":["failed"]}' AS BLOB),NULL);
INSERT INTO "jobs" VALUES(5,'a_1',NULL,'/home/me',1800000001.06,CAST('{"command":["a.sh"],"name":"a_1","after":["running"],"array":"a","at_once":1,"script":"5e8f90af9831649837e80dca","params":{"qos":"long"}}' AS BLOB),'a');
INSERT INTO "jobs" VALUES(6,'a_2',NULL,'/home/me',1800000001.06,CAST('{"command":["a.sh"],"name":"a_2","after":["running"],"array":"a","at_once":1,"script":"5e8f90af9831649837e80dca","params":{"qos":"long"}}' AS BLOB),'a');
INSERT INTO "jobs" VALUES(7,'bundled',NULL,'/home/me',1800000001.06,CAST('{"command":"true","name":"bundled","pipefail":true,"after":["blocked"],"bundle":true}' AS BLOB),NULL);
CREATE TABLE meta (
	"key" TEXT NOT NULL, 
	value TEXT NOT NULL, 
	PRIMARY KEY ("key")
);
INSERT INTO "meta" VALUES('format','6');
INSERT INTO "meta" VALUES('runner','8502e6a8c8cd3b0ebb1b7b1b5b1e75b1');
CREATE TABLE placements (
	"key" TEXT NOT NULL, 
	body BLOB NOT NULL, 
	saved_at FLOAT NOT NULL, 
	PRIMARY KEY ("key")
);
INSERT INTO "placements" VALUES('ef9cfb0856ea1065ff22e602',CAST('{"name":"d","backend":"hpc","rules":[{"condition":"memory_limit_reached and failures <= 3","growth":{"memory_mb":{"multiply":2}}},{"condition":"walltime_reached and failures <= 2","growth":{"walltime_s":{"multiply":2}}},{"condition":"cause in [''node_failure'', ''preempted''] and failures <= 3"},{"condition":"cause == ''transient'' and failures <= 2","delay":"30 * failures"},{"condition":"cause == ''stalled'' and failures <= 1"}],"max_attempts":20,"request":{"memory_mb":1024},"lore":{},"stall_s":1800,"checkpoint":{"signal":"USR1","lead_s":120}}' AS BLOB),1800000001.05);
INSERT INTO "placements" VALUES('c4fda73ef18fbdc7395864b7',CAST('{"name":"d","backend":"hpc","rules":[{"condition":"memory_limit_reached and failures <= 3","growth":{"memory_mb":{"multiply":2}}},{"condition":"walltime_reached and failures <= 2","growth":{"walltime_s":{"multiply":2}}},{"condition":"cause in [''node_failure'', ''preempted''] and failures <= 3"},{"condition":"cause == ''transient'' and failures <= 2","delay":"30 * failures"},{"condition":"cause == ''stalled'' and failures <= 1"}],"max_attempts":20,"request":{"memory_mb":1024},"lore":{}}' AS BLOB),1800000151.06);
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
INSERT INTO "scripts" VALUES('5e8f90af9831649837e80dca',CAST('{"text":"IyEvYmluL2Jhc2gKZWNobyDDqQo=","environment":["QT0x"]}' AS BLOB),1800000000.0);
CREATE TABLE statuses (
	id INTEGER NOT NULL, 
	state TEXT NOT NULL, 
	step TEXT NOT NULL, 
	body BLOB NOT NULL, 
	saved_at FLOAT NOT NULL, 
	PRIMARY KEY (id)
);
INSERT INTO "statuses" VALUES(1,'running','watch',CAST('{"plan":{"placement":"ef9cfb0856ea1065ff22e602"},"attempts":[{"number":1,"placement":"ef9cfb0856ea1065ff22e602","request":{"memory_mb":1024,"walltime_s":3600},"asked":{"walltime_s":3600},"sized_by":"the request of destination ''d''","batch":"20270115-7263b488dffc","queued_at":1800000000.03,"started_at":1800000000,"node":"node1"}]}' AS BLOB),1800000001.05);
INSERT INTO "statuses" VALUES(2,'succeeded','rest',CAST('{"plan":{"after":1,"rule":3,"grown":{},"not_before":1800000041.08,"delay":30,"placement":"c4fda73ef18fbdc7395864b7"},"attempts":[{"number":1,"placement":"c4fda73ef18fbdc7395864b7","request":{"memory_mb":1024},"sized_by":"the request of destination ''d''","batch":"20270115-e468a21a2c24","queued_at":1800000001.072,"started_at":1800000001,"ended_at":1800000006,"node":"node1","outcome":{"exit_code":1,"peak_memory_mb":50,"unsampled_share":1.0,"granted":{"cores":1,"memory_mb":1024,"walltime_s":3600}},"diagnosis":{"cause":"transient","certainty":"probable","evidence":[{"source":"stderr","text":"cat: x: Stale file handle"},{"source":"sacct","text":"job 102 FAILED"}]},"decision":{"action":"retry","rule":"cause == ''transient'' and failures <= 2","changes":{"delay_s":30},"notes":[]}},{"number":2,"placement":"c4fda73ef18fbdc7395864b7","request":{"memory_mb":1024},"sized_by":"as for attempt 1","batch":"20270115-ef2c5d05d8c8","queued_at":1800000041.1,"started_at":1800000041,"ended_at":1800000141,"node":"node1","outcome":{"exit_code":0,"peak_memory_mb":300,"unsampled_share":0.3,"granted":{"cores":1,"memory_mb":1024,"walltime_s":3600}},"diagnosis":{}}]}' AS BLOB),1800000151.06);
INSERT INTO "statuses" VALUES(3,'failed','rest',CAST('{"plan":{"placement":"c4fda73ef18fbdc7395864b7"},"attempts":[{"number":1,"placement":"c4fda73ef18fbdc7395864b7","request":{"memory_mb":1024},"sized_by":"the request of destination ''d''","batch":"20270115-714a6d1b3ae0","queued_at":1800000001.072,"started_at":1800000001,"ended_at":1800000006,"node":"node1","outcome":{"exit_code":1,"peak_memory_mb":50,"unsampled_share":1.0,"granted":{"cores":1,"memory_mb":1024,"walltime_s":3600}},"diagnosis":{"cause":"error","certainty":"certain","evidence":[{"source":"sacct","text":"job 103 FAILED"},{"source":"stderr","text":"no such sample"}]},"decision":{"action":"fail","rule":null,"changes":{},"notes":[]}}],"reason":"attempt 1 ended with exit code 1: no such sample"}' AS BLOB),1800000031.08);
INSERT INTO "statuses" VALUES(4,'paused','rest',CAST('{"plan":{},"reason":"failed has failed; this goes on once that is retried","is_blocked":true}' AS BLOB),1800000031.08);
INSERT INTO "statuses" VALUES(5,'waiting','after',CAST('{"plan":{},"reason":"waiting for running"}' AS BLOB),1800000001.06);
INSERT INTO "statuses" VALUES(6,'waiting','after',CAST('{"plan":{},"reason":"waiting for running"}' AS BLOB),1800000001.06);
INSERT INTO "statuses" VALUES(7,'paused','rest',CAST('{"plan":{},"reason":"blocked is paused; this goes on once that is retried","is_blocked":true}' AS BLOB),1800000031.08);
CREATE INDEX jobs_by_array ON jobs (array_name) WHERE array_name IS NOT NULL;
CREATE INDEX dependencies_by_key ON dependencies ("key");
CREATE INDEX being_submitted ON statuses (id) WHERE step = 'submit';
CREATE INDEX statuses_by_state ON statuses (state, id);
CREATE INDEX failures_by_time ON failures (time, cause);
CREATE INDEX claims_by_handler ON claims (handler, is_new);
CREATE INDEX claims_by_pool ON claims (pool);
DELETE FROM "sqlite_sequence";
COMMIT;
