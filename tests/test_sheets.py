"""Sample sheets: reading them as they are saved, and keeping their cells data."""

import re
import subprocess
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from asyncrunner import Config, InputError, Job, load_jobs, load_sheet
from tests.support.helpers import AWKWARD_TEXT, cli, cli_json, lines_of, sidecar, write

CLEAN = "sample,fastq\ns1,a.fq\ns2,b é.fq\n"
CELLS = [
    AWKWARD_TEXT.replace("\r", "").strip(),
    "2",
    "a b",
    "'",
    '"',
    "\\",
    "~",
    "*",
    "a=b",
    "#",
    "{x}",
    "EOF",
    "{a,b}",
]


def sheet_of(cells):
    return write("s.csv", "x,other\n" + "".join('"' + cell.replace('"', '""') + '",1\n' for cell in cells))


def commands(command, *cells):
    return [job.command for job in load_sheet(sheet_of(cells), Job(command=command))]


def output(command, shell="bash"):
    words = [shell, "-c", command] if isinstance(command, str) else command
    return subprocess.run(words, capture_output=True, text=True, stdin=subprocess.DEVNULL, check=False).stdout


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        CLEAN.replace(",", ";"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", " , "),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("\n", ",,\r\n,,,\r\n\r\n"),
        CLEAN.encode("utf-8-sig"),
        CLEAN.replace(",", "\t").encode("utf-16"),
        'Sample\n"Run 7, flow cell 2",\n\n' + CLEAN,
        "sep=;\n" + CLEAN.replace(",", ";"),
        "[Header]\nDate,today\n[Data]\n" + CLEAN,
        "#" + CLEAN + "# the end\n",
        CLEAN.replace("s2", "sample,fastq\ns2"),
        'FastQ,"A\nnote", SAMPLE\n"a.fq","x; y; z",s1\nb é.fq,,s2',
        ",sample,fast_q\n0,s1,a.fq\n1,s2,b é.fq\n",
    ],
)
def test_a_sheet_however_saved(text):
    jobs = load_sheet(write("s.csv", text), Job(name="{sample}", command=["bwa", "{fastq}"]))
    assert [(job.name, job.command) for job in jobs] == [("s1", ["bwa", "a.fq"]), ("s2", ["bwa", "b é.fq"])]


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("\n,,\n", "1: it is empty"),
        ("\nsample,fastq\n", "2: there are no rows"),
        ("s1,a.fq\ns2,b.fq\n", "1: command: the sheet has no column 'fastq'; it has {s1}, {a.fq}"),
        ("sample,fastq,fastq\na,b,c\n", "1: command: columns 2 and 3 are both named 'fastq'"),
        (CLEAN + "\nTotal: 2\n", "5: this row has 1 cell, and the header in line 1 has 2"),
        (CLEAN + "Total,\n", "4: this looks like a row of totals"),
        (CLEAN.replace("s1", ",(path)\ns1"), "2: this looks like a row of units"),
        (CLEAN + "s3,a,b.fq\n", "4: this row has 3 cells, and the header in line 1 has 2; put a cell that has a ','"),
        (CLEAN + 's3,"c.fq\ns4,d.fq\n', "4: this row cannot be read"),
        (CLEAN.encode("cp1252"), "3: this is not UTF-8"),
        ("title\n" + CLEAN + 's3,"c\nd"\n\ns1,e.fq\n', "8: name: an earlier job is also named 's1'"),
        (CLEAN + ",c.fq\n", "4: name: it is empty"),
    ],
)
def test_a_fault_is_named_with_its_line(text, complaint):
    with pytest.raises(InputError, match=re.escape(f"s.csv:{complaint}")):
        Config().preview(load_sheet(write("s.csv", text), Job(name="{sample}", command="bwa {fastq}")))


def test_columns_fill_every_field_and_an_empty_cell_leaves_out_what_is_optional():
    texts = {"name": "j-{id}", "memory": "{mem}", "cwd": "/d/{id}", "env": {"A": "{needs}", "B": "b"}}
    job = Job(command=["true"], after=["index", "{needs}"], outputs=["{id}.bam"], cores=2, **texts)
    first, second = load_sheet(write("s.tsv", "id\tmem\tneeds\na b\t4G\tit's\nc\t\t\n"), job)
    assert (first.name, first.memory, first.cwd, first.cores) == ("j-a b", "4G", "/d/a b", 2)
    assert (first.env, first.after, first.outputs) == ({"A": "it's", "B": "b"}, ["index", "it's"], ["a b.bam"])
    assert (second.memory, second.after, second.env["A"]) == (None, ["index"], "")


@pytest.mark.parametrize(
    "command",
    [
        "printf '<%s>' {x}",
        "printf '<%s>' '{x}'",
        'printf "<%s>" "{x}"',
        'printf "<%s>" "$unset{x}"',
        "printf '<%s>' $unset{x}",
        "printf '<%s>' {x}>out; cat out",
        'printf "%s" "$(printf "<%s>" {x})"',
        'printf "%s" "$( (printf "<%s>" "{x}") )"',
        "v={x}; printf '<%s>' \"$v\" # it's {x}",
        "# it's\n: \\' \"'\" '\"' $$ a#b ${#v} `echo \"'\"` $((1 << (2))); printf '<%s>' {x}",
        "cat >/dev/null <<-'END'\n\tit's\n\tEND\nprintf '<%s>' {x}",
        "case a in a) printf '<%s>' {x};; esac",
        """sh -c 'printf "<%s>" "$1"' _ {x}""",
        "eval \"$(echo :)\"; true || bash other.sh; printf '<%s>' {x}",
        ["printf", "<%s>", "{x}"],
        ["bash", "-o", "errexit", "-c", "printf '<%s>' {x}"],
        ["env", "bash", "-euo", "pipefail", "-c", "printf '<%s>' {x}"],
        ["sh", "-c", "printf '<%s>' \"$1\"", "_", "{x}"],
    ],
)
def test_a_cell_is_one_word_of_data(command):
    assert [output(each) for each in commands(command, *CELLS)] == [f"<{cell}>" for cell in CELLS]
    assert not Path("pwned").exists()


def test_a_cell_is_no_command_line_either():
    assert output(commands("{x}; echo $?", "echo hello")[0]) == "127\n"


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("cat <<EOF\n{x}\nEOF", "in a here-document"),
        ("cat <<'EOF' | cat\n{x}\nEOF", "in a here-document"),
        ("echo `echo {x}`", "between backticks"),
        ('echo "${unset:-{x}}"', "within ${...}"),
        ("echo $'{x}'", "within $'...'"),
        ("eval echo {x}", "in what `eval` hands to a shell"),
        ('eval 2>&1 "$(echo echo {x})"', "in what `eval` hands to a shell"),
        ("/bin/bash -ec 'echo {x}'", "in the text of a second shell"),
        ("bash <<< 'echo {x}'", "in the text of a second shell"),
        ("bash -o errexit -O extglob \\\n -Ec 'echo {x}'", "in the text of a second shell"),
        ("\"$BASH\" 2>/dev/null -c 'echo {x}'", "in the text of a second shell"),
        ("flock lock -c 'echo {x}'", "in what `flock` hands to a shell"),
        ("echo echo {x} | sh", "in a command that pipes text to a shell"),
        ("echo echo {x} | env bash -o pipefail 2>&1", "in a command that pipes text to a shell"),
        ("echo {x} | xargs -I@ sh -c 'echo @'", "in a command that pipes text to a shell"),
        ('line="echo {x}"; eval $line', "in a command that runs a variable as shell"),
        ('line="echo {x}"; bash -c "$line"', "in a command that runs a variable as shell"),
        ('echo "$(case a in a) echo {x};; esac)"', "after a `case`"),
    ],
)
def test_where_quotes_would_not_help_only_a_plain_cell_is_taken(command, cause):
    assert output(commands(command, "dir/s_1.fq")[0]) == "dir/s_1.fq\n"
    for cell in ("a b", "$(touch pwned)", ""):
        with pytest.raises(InputError, match=re.escape(f"s.csv:3: {{x}} stands {cause}") + ".*--env"):
            commands(command, "plain", cell)


@pytest.mark.parametrize(
    ("command", "cell", "complaint"),
    [
        ("echo $(( ({x} + 1) * 2 ))", "n", "stands in arithmetic"),
        ("[[ {x} -gt 1 ]] && echo many", "a[$(touch pwned)]", "bash may evaluate {x}"),
        ("n={x}; echo $((n + 1))", "a[`touch pwned`]", "bash may evaluate {x}"),
        ("cat <<EOF\nE{x}\ntouch pwned\nEOF", "OF", "in a here-document"),
        ("a=(| {x})", "a\ntouch pwned\n", "bash may evaluate {x}"),
        ("cat <<E\n$(\nE\n){x}", "a b", "after a here-document whose end is unclear"),
        ("cat <<{x}\na\n", "a", "the end of its here-document cannot be told"),
        ("cat <<EOF\n$HOME{x}\nEOF", "a", "write ${HOME}"),
        (["ssh", "host", "ls", "{x}"], "a;b", "what `ssh` hands to a shell"),
        (["sbatch", "--wrap=ls {x}"], "a;b", "what `--wrap` hands to a shell"),
        ('sbatch --wrap="ls {x}"', "a;b", "what `--wrap` hands to a shell"),
        ("echo ls {x} | sbatch -p main", "a;b", "pipes text to a shell"),
        ("echo '{x}", "a", "its ' is never closed"),
        ('ls "{x}"/*', "", "would start at /"),
        ("echo hello", "a", "no column is used, so all jobs would be the same; use one of: {x}, {other}"),
    ],
)
def test_what_cannot_be_made_safe_is_refused(command, cell, complaint):
    with pytest.raises(InputError, match=re.escape(complaint)):
        commands(command, cell)


PIECES = [
    *"'\"`\\#(){} \n;$",
    "{x}",
    "{x}",
    "$(",
    "${v:-",
    "$'",
    "$((1",
    "))",
    "<<E\n",
    "\nE\n",
    "echo ",
    "case a in a) ",
]
BREAKS_OUT = "".join(f"{close};touch pwned;\n$(touch pwned)`touch pwned`\nE\n" for close in ("", "'", '"', ")", "\\"))


@settings(max_examples=300)
@given(st.lists(st.sampled_from(PIECES), max_size=6), st.lists(st.sampled_from(PIECES), max_size=3))
def test_no_line_of_shell_lets_a_cell_run(before, after):
    try:
        [command] = commands("".join(["echo ", *before, "{x}", *after]), BREAKS_OUT)
    except InputError:
        return
    output(command), output(command, "sh")
    assert not Path("pwned").exists(), command


@pytest.mark.parametrize(
    "text",
    [
        "${x} ${other} \\{x} {} {a,b} {1..3}",
        "awk '{print}' | awk '{print $1}' | awk {print} | awk '{n++}' | sed '{p}' | sed '/a.b/{d}' | jq '{name}'",
        "curl -w %{http_code} @{upstream} '\\d{3}' {fd}>log",
        "python3 -c \"print(f'{value}')\" '{{json}}'",
    ],
)
def test_other_languages_braces_pass_untouched(text):
    assert commands(f"{text} {{x}}", "a") == [f"{text} 'a'"]


@pytest.mark.parametrize(
    ("fields", "complaint"),
    [
        ({"command": "bwa {fastqq}"}, "command: the sheet has no column 'fastqq'; did you mean {fastq}?"),
        ({"command": "bwa '{fatsq}'"}, "did you mean {fastq}?"),
        ({"command": "bwa {reads}"}, "no column 'reads'; it has {sample}, {fastq}. For the braces themselves, write"),
        ({"command": 'bwa {fastq} > "out/{id}.sam"'}, "no column 'id'"),
        ({"command": "bwa {fastq} >{id}.sam; cat {id}|wc"}, "no column 'id'"),
        ({"command": "bwa {fastq} > 'out/{id}_1.sam'"}, "no column 'id'"),
        ({"command": "bwa {fastq} {read-group}"}, "no column 'read-group'"),
        ({"command": "bwa {fastq} {n}"}, "no column 'n'"),
        ({"command": ["bwa", "{reads}"]}, "no column 'reads'"),
        ({"command": "bwa {fastq}", "cwd": "{folder}"}, "cwd: the sheet has no column 'folder'"),
    ],
)
def test_a_misspelt_column(fields, complaint):
    with pytest.raises(InputError, match=re.escape(complaint)):
        load_sheet(write("s.csv", CLEAN), Job(**fields))


def test_doubled_braces_are_the_braces_themselves():
    assert commands(["jq", "{{name}}", "{{x}}", "{x}"], "a") == [["jq", "{name}", "{x}", "a"]]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("s.csv", CLEAN),
        ("s.txt", CLEAN),
        ("s.txt", CLEAN.replace(",", ";")),
        ("s", "id\tRead 1\ns1\ta.fq\n"),
        ("s.txt", '"sample","fastq"\n"s1","a,b.fq"\n'),
    ],
)
def test_a_sheet_is_no_list_of_commands(name, text):
    with pytest.raises(InputError, match=rf"this is a sample sheet.*asyncrunner run --each \S*{name} --name"):
        load_jobs(write(name, text))


@pytest.mark.parametrize("text", ["date;hostname\nls;pwd", "tool a,b\ntool c,d", "echo\ta\nsleep\t1", "cd a;make\nx;y"])
def test_a_list_of_commands_is_no_sheet(text):
    assert [job.command for job in load_jobs(write("j.txt", text))] == text.split("\n")


def test_run_each():
    write("s.csv", "Sample;Mem;Needs\nb;200;a\na;1G;\n")
    line = ["--each", "s.csv", "--name", "{sample}", "--mem", "{mem}", "--after", "{needs}"]
    line += ["--", "echo {sample} ${ASYNCRUNNER_MEMORY_MB} | awk '{print}' >> log"]
    assert cli("run", *line).stdout.startswith("s.csv: 2 jobs, 200M to 1G, on this machine\n")
    assert "Skipped 2 jobs" in cli("run", *line).stdout
    assert lines_of("log") == ["a 1024", "b 200"]
    write("s.csv", "Sample;Mem;Needs\nc;1G;\nd;lots;\n")
    assert "s.csv:3: --mem: 'lots' is not a size" in cli("run", *line, status=2).stderr


def test_submit_each_names_the_row_that_the_sidecar_refuses():
    line = ["--each", "s.csv", "--name", "{sample}", "--cores", "{n}", "--", "true"]
    with sidecar():
        write("s.csv", "sample,n\na,1\n\nb,many\n")
        assert "s.csv:4: cores: expected a whole number" in cli("submit", *line, status=2).stderr
        write("s.csv", "sample,n\na,1\n\nb,1\n")
        assert [job["name"] for job in cli_json("submit", *line)["jobs"]] == ["a", "b"]
        cli("wait")
