"""`python stub_command.py NAME ARGUMENT...` imitates the files and output of a command that recipes run.

Each result contains a digest of the flags and inputs that produced it, and scores derive from that digest.

Environment variables:
    STUB_LOG: The file to which each call is appended, as a line of JSON.
    STUB_BLOCK: A regular expression. A matching command line waits until `STUB_LOG.release` exists.
    STUB_FAIL: A regular expression. A matching command line fails.
    STUB_OUTPUT: Text to append to each decoded output.
    STUB_STOP_REASON: The reason that training logs for stopping. The default is the last update.
    STUB_SCORES: A JSON object with constant scores, by metric.
    STUB_PAIR_COUNTS: A JSON object with the size of each prepared split.
"""

import json
import os
import re
import sys
import time
import zlib

IGNORED_FLAGS = ("--user-dir", "--save-dir", "--out", "--compute-dtype", "--num-workers", "--html")


def parse_flags(arguments):
    """Return each flag's last values. The positional arguments are under the empty string."""
    flags, name = {"": []}, ""
    for argument in arguments:
        if argument.startswith("--"):
            flags[name := argument] = []
        else:
            flags[name].append(argument)
    return flags


def read_text(path):
    with open(path) as file:
        return file.read()


def write_text(path, text):
    os.makedirs(os.path.dirname(path), exist_ok=True)
    with open(path, "w") as file:
        file.write(text)


def compute_digest(flags):
    items = [
        (name, [read_text(value) if value.endswith(".pt") else value for value in values])
        for name, values in sorted(flags.items())
        if name and name not in IGNORED_FLAGS
    ]
    return str(zlib.crc32(repr(items).encode()))


def compute_score(path, metric):
    constant_scores = json.loads(os.environ.get("STUB_SCORES", "{}"))
    return constant_scores.get(metric, 30 + zlib.crc32((read_text(path) + metric).encode()) % 1000 / 1000)


def run_divgen(command, *positionals, flags):
    metrics = flags.get("--metrics", [])
    if command == "path":
        print("plugin")
    elif command == "prepare":
        (directory,) = flags["--out"]
        for name in ("text/train.response", "text/valid.response", "text/test.response", "subwords/test.de"):
            write_text(f"{directory}/{name}", "a b\n" * 100)
        pair_counts = json.loads(os.environ.get("STUB_PAIR_COUNTS", '{"train": 100}'))
        splits = {split: {"pairs": count} for split, count in pair_counts.items()}
        write_text(f"{directory}/divgen.json", json.dumps({"corpus": positionals[0], "splits": splits}))
    elif command == "average":
        write_text(flags["--out"][0], "mean of " + read_text(f"{positionals[0]}/checkpoint_last.pt"))
    elif command == "perplexity":
        print(json.dumps({"hits@1": {"score": 50, "signature": "hits@1"}}))
    elif command == "score":
        print(json.dumps({metric: {"score": compute_score(positionals[0], metric)} for metric in metrics}))
    elif command == "compare":
        paths = dict(system.split(",")[0].rsplit("=", 1) for system in positionals)
        records = {metric: {"systems": {}} for metric in metrics}
        for metric, record in records.items():
            for name, path in paths.items():
                score = compute_score(path.replace("*", "1"), metric)
                record["systems"][name] = {"mean": score, "scores": [score], "difference": 0}
        print(json.dumps({"metrics": records}))


def main(name, *arguments):
    log_path, command_line, flags = (
        os.environ["STUB_LOG"],
        " ".join([name, *arguments]),
        parse_flags(arguments),
    )
    record = {"command": [name, *arguments], "pid": os.getpid(), "devices": os.getenv("CUDA_VISIBLE_DEVICES")}
    if name == "fairseq-train":
        checkpoint_path = f"{flags['--save-dir'][0]}/checkpoint_last.pt"
        record["is_resumed"] = os.path.exists(checkpoint_path)
        write_text(checkpoint_path, compute_digest(flags))
        write_text(checkpoint_path.replace("_last", "_best"), compute_digest(flags))
    elif name == "fairseq-generate":
        print(compute_digest(flags) + os.environ.get("STUB_OUTPUT", ""), flush=True)
    with open(log_path, "a") as log:
        log.write(json.dumps(record) + "\n")
    if re.search(os.environ.get("STUB_FAIL", "^$"), command_line):
        sys.exit("simulated failure")
    deadline = time.monotonic() + 120
    while re.search(os.environ.get("STUB_BLOCK", "^$"), command_line) and time.monotonic() < deadline:
        if os.path.exists(f"{log_path}.release"):
            break
        time.sleep(0.05)
    if name == "fairseq-train":
        print(os.environ.get("STUB_STOP_REASON", "num_updates: 1 >= max_update: 1"))
        print("done training in 0.1 seconds")
    elif name == "divgen":
        run_divgen(*flags[""], flags=flags)


if __name__ == "__main__":
    main(*sys.argv[1:])
