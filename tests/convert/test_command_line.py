import pytest

from optlab.convert.command_line import parse_arguments
from optlab.errors import InputError


@pytest.mark.parametrize(
    ("text", "options"),
    [
        ("run --a 1 --b-c=2 --d", {"a": "1", "b_c": "2", "d": True}),
        ("run --a -1 --a -2e-3 # --b 2", {"a": "-2e-3"}),
        (
            'run --a x y \\\n  --b \'p q\' --c "r \\"s\\""',
            {"a": ["x", "y"], "b": "p q", "c": 'r "s"'},
        ),
        ("export X=3\nY=${X}0\nrun --a $Y --b ${Z:-7} --c '$X'", {"a": "30", "b": "7", "c": "$X"}),
        ('ARGS="--a 1\n  --b 2"\nrun $ARGS > log --c 3', {"a": "1", "b": "2"}),
        ("run --a $(touch made; echo 1) --b $UNSET", {"a": "$(touch made; echo 1)", "b": "$UNSET"}),
        (
            "pip install --upgrade x && torchrun --n 2 -m go --a 1 --b 2 &",
            {"n": "2", "a": "1", "b": "2"},
        ),
        (
            "n=4\nrun --a $(expr 12 / $n) --b $((n * 3)) --c $((n*n+1))",
            {"a": "3", "b": "12", "c": "$((n*n+1))"},
        ),
        ("A=1\nif x; then\n A=2\nfi\nB=3\nrun --a $A --b $B", {"a": "$A", "b": "3"}),
        ("A=1\nx && A=2\ncd y && B=3 run --a $A --b $B", {"a": "$A", "b": "3"}),
        ("A=1\nfor A in 2 3; do run --a $A; done", {"a": "$A"}),
        ('run --a 1 $MORE --b 2 "$@"', {"a": "1", "b": "2"}),
        ("ARGS=(\n  --a 1\n  # why\n  --b 2\n)", {"a": "1", "b": "2"}),
    ],
)
def test_shell_forms(text, options):
    assert parse_arguments(text, "run.sh").document.value == options


def test_what_only_a_run_would_tell_is_a_warning(convert):
    got = convert("for lr in 1 2; do\n train --learning_rate $lr --max_steps 3 $MORE\ndone")
    assert "known only when the tool runs" in got.left["learning_rate"]
    assert "A variable on line 2 may add options" in got.warnings


def test_other_commands_are_named():
    command = parse_arguments("one --a --b --c\ntwo \\\n--a --b --c --d", "run.sh")
    assert (command.words, command.other_lines) == (["two"], [1])
    assert command.document.places["d",] == "run.sh:3"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("\nrun --a 'open", "run.sh:2: a quotation mark"),
        ("A=x\n" + "A=$A$A\n" * 60 + "run --a $A", "a word is over"),
    ],
)
def test_bad_scripts(text, message):
    with pytest.raises(InputError, match=message):
        parse_arguments(text, "run.sh")
