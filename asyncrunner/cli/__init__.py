"""The `asyncrunner` command."""

import atexit
import gc
import io
import sys

import click

from asyncrunner.cli import (
    act,
    check,
    convert,
    explain,
    foreign,
    forget,
    login,
    logs,
    migrate,
    report,
    rescue,
    resume,
    run,
    sbatch,
    scan,
    serve,
    status,
    submit,
)


def _version(context: click.Context, _: click.Parameter, is_asked: bool) -> None:
    if is_asked:
        from importlib.metadata import version

        try:
            from asyncrunner._scan import KERNELS

            scanner = f"native, {KERNELS[0]}"
        except ImportError:
            scanner = "plain Python; the native one was not built"
        click.echo(f"asyncrunner {version('asyncrunner')} (scanner: {scanner})")
        context.exit()


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.option(
    "--version",
    is_flag=True,
    is_eager=True,
    expose_value=False,
    callback=_version,
    help="Show the version, and which log scanner is in use.",
)
def commands() -> None:
    """Run batch jobs, find out why they failed, and resubmit them with more of what ran out.

    To begin, try `asyncrunner run job.sbatch` or `asyncrunner run -- echo hello`. Every command has --help.

    Exit status: 0 if all jobs succeeded, 1 if some did not, 2 for bad usage or any other error.
    """


for command in (
    run.run,
    sbatch.sbatch,
    resume.resume,
    serve.serve,
    submit.submit,
    submit.wait,
    status.status,
    explain.explain,
    logs.logs,
    act.cancel,
    act.retry,
    forget.forget,
    scan.scan,
    foreign.diagnose,
    foreign.adopt,
    rescue.rescue,
    report.report,
    check.check,
    login.login,
    migrate.migrate,
    convert.import_,
):
    commands.add_command(command)


def main() -> None:
    atexit.register(gc.freeze)  # Python's last collection would take a quarter of a short command's time
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    commands(prog_name="asyncrunner")
