"""A long run of the fuzzers that the tests run briefly.

python loadtests/fuzzing.py [--examples N] [--seed N] [TARGET...]      with Hypothesis
python loadtests/fuzzing.py --atheris SECONDS [TARGET...]              guided by coverage; pip install atheris

The targets are the parsers in tests/fuzz; `link`, which is a host's messages to the broker; and
`openapi`, which is Schemathesis on a cluster that this starts, with a 25th of the examples for each route.
All run under a cap on memory. The exit code is 1 if any of them failed.
"""

import argparse
import resource
import signal
import subprocess
import sys
import tempfile
import traceback
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))

MEMORY_BYTES = 2 << 30
SLOW_S = 10
CALL_COST = 25


def with_hypothesis(name, examples, seed_number):
    from fuzz import links, services
    from fuzz.damage import damaged, run
    from fuzz.parsers import TARGETS
    from harness import running_cluster

    try:
        if name == "link":
            run(links.tell, links.LIES, examples, seed_number)
        elif name == "openapi":
            with running_cluster("--cpus", "1") as cluster:
                statuses = services.probe(cluster, examples // CALL_COST, seed_number)
            print(f"{statuses.total():,} calls, by status: {dict(sorted(statuses.items()))}")
        else:
            run(TARGETS[name], damaged(TARGETS[name]), examples, seed_number)
    except (Exception, BaseExceptionGroup):
        traceback.print_exc(limit=-3)
        return False
    return True


def with_atheris(name, seconds):
    """In a process of its own, since libFuzzer ends the one that it runs in."""
    with tempfile.TemporaryDirectory(prefix="tycoon-corpus-") as corpus:
        words = [sys.executable, __file__, "--atheris", str(seconds), "--corpus", corpus, name]
        done = subprocess.run(
            words, cwd=corpus, capture_output=True, text=True, errors="replace", check=False
        )
    print(done.stdout + done.stderr[-1500:] if done.returncode else done.stderr.splitlines()[-1])
    return not done.returncode


def be_atheris(name, seconds, corpus):
    import atheris

    packages = [
        "tycoon",
        *(f"tycoon_{part}" for part in ("core", "bank", "broker", "hostagent", "sim", "cli")),
    ]
    with atheris.instrument_imports(include=packages):
        from fuzz.parsers import TARGETS
    from fuzz.damage import WORDS

    for number, sample in enumerate(TARGETS[name].samples):
        (corpus / str(number)).write_bytes(sample)
    spelt = ("".join(f"\\x{byte:02x}" for byte in word) for word in WORDS if len(word) < 64)
    (corpus / "words").write_text("".join(f'"{word}"\n' for word in spelt))
    options = [f"-max_total_time={seconds}", f"-timeout={SLOW_S}", f"-dict={corpus / 'words'}"]
    atheris.Setup([name, str(corpus), *options], TARGETS[name])
    atheris.Fuzz()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("targets", nargs="*")
    parser.add_argument("--examples", type=int, default=5000)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--atheris", type=int, metavar="SECONDS")
    parser.add_argument("--corpus", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_BYTES, MEMORY_BYTES))
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that a cluster is taken down.
    if args.corpus:
        be_atheris(*args.targets, args.atheris, args.corpus)
    from fuzz.parsers import TARGETS

    failed = []
    for name in args.targets or [*TARGETS, *(() if args.atheris else ("link", "openapi"))]:
        print(name, flush=True)
        if args.atheris:
            passed = with_atheris(name, args.atheris)
        else:
            passed = with_hypothesis(name, args.examples, args.seed)
        failed += [name] * (not passed)
    print(f"Failed: {', '.join(failed) or 'none'}.")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
