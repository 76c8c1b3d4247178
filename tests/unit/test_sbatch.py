"""#SBATCH lines become options, however they were saved, and none is passed over in silence."""

import codecs
import random
import warnings

import pytest

from tycoon import InvalidInput
from tycoon.submission import make_spec
from tycoon_core.selectors import parse_selector

GIB = 1 << 30
CLEAN = """#!/bin/bash
#SBATCH --job-name=train
#SBATCH --cpus-per-task=4
#SBATCH --mem=8G
#SBATCH --gres=gpu:a100:2
#SBATCH --time=1-02:03
#SBATCH --array=0-15:5%2
#SBATCH --dependency=afterok:7:8,afterany:9
#SBATCH --output=logs/%x-%A_%a.out
#SBATCH --constraint=(intel|amd)&avx2
echo $SLURM_ARRAY_TASK_ID
"""


@pytest.fixture
def spec_of(tmp_path):
    def make(text, **options):
        (tmp_path / "job.sh").write_bytes(text if isinstance(text, bytes) else text.encode())
        return make_spec([], {"script": tmp_path / "job.sh", **options})

    with warnings.catch_warnings():
        warnings.simplefilter("error")
        yield make


def test_common_directives_are_honoured(spec_of):
    spec = spec_of(CLEAN)
    assert (spec.name, spec.cpus, spec.mem_bytes, spec.gpus, spec.time_s) == ("train", 4, 8 * GIB, 2, 93780)
    assert (spec.array, spec.after) == ("0-15:5%2", ["afterok:7:8", "afterany:9"])
    assert (spec.output, spec.slurm) == ("logs/%x-%A_%a.out", True)
    assert spec.require == "feature in (intel,amd),feature in (avx2),gpu.model=a100"
    wanted = {"CPUS_PER_TASK": "4", "ARRAY_TASK_COUNT": "4", "ARRAY_TASK_MAX": "15", "ARRAY_TASK_STEP": "5"}
    assert {name: spec.env[f"SLURM_{name}"] for name in wanted} == wanted
    assert "SLURM_NTASKS" not in spec.env


@pytest.mark.parametrize("seed", range(30))
def test_script_as_people_save_it_means_the_same(spec_of, seed):
    chance, (first, *directives, last) = random.Random(seed), CLEAN.splitlines()
    lines = [first]
    for name, _, bare in (line.removeprefix("#SBATCH ").partition("=") for line in directives):
        short = {"--job-name": "-J", "--time": "-t", "--array": "-a", "--output": "-o"}.get(name)
        value = chance.choice(["{}", '"{}"', "'{}'"]).format(bare)
        forms = [f"{name}={value}", f"{name} {value}", f"{name}\t{value}", f"{name.upper()}={value}"]
        option = chance.choice(forms + [f"{short}{value}", f"{short} {value}"] * bool(short))
        gap, ending = (
            chance.choice([" ", "\t", "   "]),
            chance.choice(["", " ", "\t# it's needed", " ## --mem=1"]),
        )
        lines += [
            *chance.choice([[], [""], ["# a note"], ["##SBATCH --hold"]]),
            f"#SBATCH{gap}{option}{ending}",
        ]
    saved = (
        chance.choice([b"", codecs.BOM_UTF8]) + chance.choice(["\n", "\r\n"]).join([*lines, last]).encode()
    )
    untidy, clean = spec_of(saved), spec_of(CLEAN)
    untidy.script = clean.script
    assert untidy == clean


@pytest.mark.parametrize(
    ("options", "field", "value"),
    [
        *(("-t 90", "time_s", 5400), ("-t 1:30", "time_s", 90), ("-t 1:00:05", "time_s", 3605)),
        *(("-t 2-1", "time_s", 176400), ("-t 0-0:0:7", "time_s", 7), ("-t 0", "time_s", None)),
        *(("--mem 2048", "mem_bytes", 2 * GIB), ("-n 2 -c 3 --mem-per-cpu 1g", "mem_bytes", 6 * GIB)),
        *(
            ("-N 2 -n 8", "cpus", 4),
            ("-n 8 --ntasks-per-node 8", "cpus", 8),
            ("-G 2 --cpus-per-gpu 3", "cpus", 6),
        ),
        *(("-N 2 -G 4", "gpus", 2), ("--gres gpu", "gpus", 1), ("-n 2 --gpus-per-task 1", "gpus", 2)),
        *(("-N 2-4", "nodes", 2), ("-w n[08-10]", "require", "host in (n08,n09,n10)")),
        *(("-x a,b[1,3]", "require", "host notin (a,b1,b3)"), ("-d 7", "after", ["afterany:7"])),
        *(("-c 2 -c 3", "cpus", 3), ("-D /srv", "cwd", "/srv"), ("--open-mode=append", "append", True)),
    ],
)
def test_values_mean_what_they_do_in_slurm(spec_of, options, field, value):
    warnings.simplefilter("ignore")
    assert getattr(spec_of(f"#SBATCH {options}\ntrue"), field) == value


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        *(("--hold", "cannot honour"), ("--begin=now+1hour", "cannot honour"), ("--memm=4G", "Is it --mem")),
        *(("--mem", "value is missing"), ("--mem = 4G", "without spaces"), ("--mem=0", "all of a node's")),
        *(("\N{EN DASH}-mem=4G", "not an option"), ("-J my job", "not an option"), ("-J 'open", "quotation")),
        *(("-t 2h", "Slurm's times"), ("-d singleton", "only afterok"), ("--gres=fpga:1", "one kind of gpu")),
        *(
            ("--mem=1G --mem-per-cpu=1G", "cannot go with"),
            ("-N 2 -n 3", "evenly"),
            ("-C [a|b]", "joined by"),
        ),
        *(("-o out.%q", "no placeholder"), ("-a 1..5", "1-100"), ("-w n[1-9999999]", "over 400")),
        ("-n 2\nsrun ./solver", "one task on each node"),
    ],
)
def test_what_cannot_be_honoured_is_refused_with_its_line(spec_of, options, cause):
    with pytest.raises(InvalidInput, match="Line 2, #SBATCH") as refusal:
        spec_of(f"#!/bin/sh\n#SBATCH {options}\ntrue")
    assert cause in str(refusal.value)
    assert not spec_of(f"#!/bin/sh\n#SBATCH {options}\ntrue", sbatch=False).slurm


def test_what_is_passed_over_is_named(spec_of):
    with pytest.warns(UserWarning, match="not applied") as notes:
        spec = spec_of("#SBATCH -p gpu --mail-type=END\n  #SBATCH -c 2\n#sbatch -c 3\ntrue\n#SBATCH -c 4")
    named = ["Line 2", "Line 3", "Line 5", "--partition=gpu", "--mail-type=END"]
    assert all(name in str(note.message) for name, note in zip(named, notes, strict=True))
    assert spec.cpus == 1


def test_options_that_are_given_win_and_requirements_add_up(spec_of):
    spec = spec_of(CLEAN, cpus=2, name="mine", mem=None, require="rack=r1", env={"SLURM_SUBMIT_HOST": "here"})
    assert (spec.cpus, spec.name, spec.mem_bytes, spec.env["SLURM_CPUS_PER_TASK"]) == (
        2,
        "mine",
        8 * GIB,
        "2",
    )
    assert (spec.require[:8], "a100" in spec.require, spec.env["SLURM_SUBMIT_HOST"]) == (
        "rack=r1,",
        True,
        "here",
    )


@pytest.mark.parametrize(("feature", "has"), [("a100", 1), ("avx2", 1), ("ib", 1), ("ssd", 0), ("h100", 0)])
def test_feature_is_a_model_an_extension_or_a_flag(feature, has):
    labels = {"gpu.model": "a100", "cpu.avx2": "true", "ib": "yes", "ssd": "false"}
    assert [each.matches(labels) for each in parse_selector(f"feature={feature},feature!={feature}")] == [
        has,
        not has,
    ]
