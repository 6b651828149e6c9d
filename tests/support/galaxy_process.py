"""Real Galaxy without its web server, run by the Python of its own environment: `galaxy_process.py FOLDER`.

It reads orders as lines of JSON on standard input, and answers each with a line on the descriptor ANSWERS.
"""

import json
import logging
import os
import sys

import galaxy.app
from galaxy import model
from galaxy.work.context import WorkRequestContext


def boot(folder):
    galaxy.app.app = galaxy.app.UniverseApplication(
        config_dir=folder,
        data_dir=f"{folder}/data",
        managed_config_dir=folder,
        job_config_file=f"{folder}/job_conf.yml",
        tool_config_file=f"{folder}/tool_conf.xml",
        database_connection=f"sqlite:///{folder}/galaxy.sqlite?isolation_level=IMMEDIATE",
        id_secret="a secret for the tests alone",
        conda_auto_init=False,
        involucro_auto_init=False,
        enable_mulled_containers=False,
        dependency_resolvers=[],
        enable_celery_tasks=False,
        watch_job_rules=False,
        use_heartbeat=False,
        __file__=None,
        global_conf={},
    )
    return galaxy.app.app


def run(app, session, script):
    user = session.get(model.User, 1)
    if user is None:
        user = model.User(email="user@example.org", username="user")
        user.set_password_cleartext("a password")
        session.add(user)
        session.commit()
        app.security_agent.create_private_user_role(user)
    session.add(history := model.History(user=user))
    session.commit()
    tool, trans = app.toolbox.get_tool("shell"), WorkRequestContext(app, user=user, history=history)
    job = tool.execute(trans, incoming={"script": script}, history=history)[0]
    session.commit()
    app.job_manager.enqueue(job, tool=tool)
    session.commit()
    return job.id


def look(app, session, number):
    job = session.get(model.Job, number)
    output = job.output_datasets[0].dataset
    return {
        "state": job.state,
        "info": job.info,
        "stderr": job.tool_stderr,
        "name": job.job_runner_external_id,
        "output": "".join(open(output.get_file_name())) if job.state == "ok" else None,
    }


def delete(app, session, number):
    session.get(model.Job, number).mark_deleted(app.config.track_jobs_in_database)
    session.commit()


def main():
    os.umask(0)  # the cluster's user is another one
    logging.basicConfig(level=logging.INFO)
    app = boot(sys.argv[1])
    with open(int(os.environ["ANSWERS"]), "w") as answers:
        for line in sys.stdin:
            order, argument = json.loads(line)
            with app.model.session() as session:
                print(json.dumps(globals()[order](app, session, argument)), file=answers, flush=True)
    os._exit(0)


if __name__ == "__main__":
    main()
