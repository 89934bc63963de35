"""Time `fairseq-train` with and without the plugin, on the same batches.

    python -m benchmarks.training --text train.de train.en

Without --text the corpus is synthetic. Run it on an idle machine.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import torch
from tabulate import tabulate

import divgen_fairseq
from benchmarks.training_corpus import (
    Corpus,
    binarize_pairs,
    concatenate_pairs,
    generate_synthetic_pairs,
    read_pairs,
)
from divgen_fairseq.adapters.options import has_fast_bf16
from divgen_fairseq.kernels.linear import apply_projection

COMMON_FLAGS = (
    "--max-tokens 4000 --label-smoothing 0.1 --dropout 0.3 --adam-betas (0.9,0.98) --weight-decay 0.0001 "
    "--lr 5e-4 --lr-scheduler inverse_sqrt --warmup-updates 4000 --no-save --num-workers 0 "
    "--distributed-world-size 1 --log-format json"
)
STOCK_ARCH = "transformer_iwslt_de_en --share-all-embeddings"
STOCK_FLAGS = f"--arch {STOCK_ARCH} --criterion label_smoothed_cross_entropy --optimizer adam"
JOINT_FLAGS = "--arch local_joint_attention_iwslt_de_en --criterion rrm_cross_entropy --optimizer fused_adam"
PLUGIN_TRANSFORMER_FLAGS = (
    f"--arch rrm_{STOCK_ARCH} --optimizer fused_adam --compute-dtype bf16 --itf-lambda 0.4"
)
CPU_SYSTEMS = {
    "stock": STOCK_FLAGS,
    "joint-bf16": f"{JOINT_FLAGS} --compute-dtype bf16",
    "joint-fp32": JOINT_FLAGS,
    "itf-bf16": f"{PLUGIN_TRANSFORMER_FLAGS} --criterion itf_cross_entropy",
    "itf-rrm-bf16": f"{PLUGIN_TRANSFORMER_FLAGS} --criterion rrm_cross_entropy",
    "stock-itf-fp32": f"--arch {STOCK_ARCH} --criterion itf_cross_entropy --optimizer fused_adam",
}
GPU_SYSTEMS = {
    "stock": f"{STOCK_FLAGS} --fp16",
    "joint-fp16": f"{JOINT_FLAGS} --fp16",
    **{name: flags for name, flags in CPU_SYSTEMS.items() if "bf16" in name},
    **{
        f"{name}-{step}": f"{CPU_SYSTEMS[name]} --training-step {step}"
        for name in ("joint-bf16", "itf-bf16")
        for step in ("compiled", "compiled_graph")
    },
}

# On Linux a process inherits its parent's peak memory, and this one has loaded torch and the corpus.
# This small intermediate process runs its arguments and prints their peak memory.
PEAK_MEMORY_SCRIPT = (
    "import resource, subprocess, sys; status = subprocess.call(sys.argv[1:]); "
    "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss); sys.exit(status)"
)


@dataclass(frozen=True)
class Workload:
    """A choice of `--shape`.

    Attributes:
        vocab_size: The dictionary size.
        min_target_length: If set, sentences are concatenated to this many target tokens.
        flags: Additional `fairseq-train` flags.
        measures_validation: Whether to time a validation pass instead of updates.
    """

    vocab_size: int = 31_000
    min_target_length: int | None = None
    flags: str = ""
    measures_validation: bool = False


WORKLOADS = {
    "standard": Workload(),
    "4k-types": Workload(vocab_size=4_000),
    "250k-types": Workload(vocab_size=250_000),
    "200-tokens": Workload(min_target_length=190),
    "16-sentences": Workload(flags="--batch-size 16"),
    "validation": Workload(measures_validation=True),
}


@dataclass(frozen=True)
class Measurement:
    """The speed and memory use of one run. Only target tokens are counted."""

    tokens_per_second: float
    seconds_per_update: float
    peak_gigabytes: float
    warmup_seconds: float  # from the start of training to the first timed step, including compilation


def count_batches(corpus: Corpus, workload: Workload) -> int:
    """Return the number of training batches in one epoch of `corpus`, under the flags of `workload`."""
    from fairseq import options, tasks  # after the plugin, which patches fairseq's import

    flags = f"{STOCK_FLAGS} {COMMON_FLAGS} {workload.flags}".split()
    args = options.parse_args_and_arch(options.get_training_parser(), [str(corpus.directory), *flags])
    task = tasks.setup_task(args)
    task.load_dataset("train")
    batches = task.get_batch_iterator(
        task.dataset("train"),
        args.max_tokens,
        args.batch_size,
        required_batch_size_multiple=args.required_batch_size_multiple,
    )
    return len(batches)


def measure_training(
    flags: str, corpus: Corpus, workload: Workload, update_count: int, use_gpu: bool
) -> Measurement:
    """Run `fairseq-train`, and time it by the arrival of its log lines after two log intervals of warmup.

    With CUDA graphs the warmup is two epochs, in which every graph is captured and verified.

    Args:
        flags: The system's model, criterion and optimizer flags.
        corpus: The training data.
        workload: The batch flags, and whether to time validation.
        update_count: The number of updates to time.
        use_gpu: Whether to train on the GPU.
    """
    log_interval = 20 if use_gpu else 1  # Logging synchronizes the GPU.
    warmup_count = 2 * log_interval
    if "_graph" in flags:
        warmup_count = -(-2 * count_batches(corpus, workload) // log_interval) * log_interval
    command = [sys.executable, "-c", PEAK_MEMORY_SCRIPT]
    command += [sys.executable, "-u", "-m", "fairseq_cli.train", str(corpus.directory)]
    command += f"{COMMON_FLAGS} {flags} {workload.flags} --log-interval {log_interval}".split()
    command += [] if use_gpu else ["--cpu"]
    if workload.measures_validation:
        command += ["--max-update", "1"]
    else:
        command += ["--max-update", str(warmup_count + update_count), "--disable-validation"]
    if "fused_adam" in flags:  # The stock systems run without the plugin.
        command += ["--user-dir", str(Path(divgen_fairseq.__file__).parent)]
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(command, cwd=corpus.directory, text=True, **streams) as process:
        log = [(time.perf_counter(), line) for line in process.stdout]
    if process.returncode:
        sys.exit("".join(line for _, line in log[-30:]) + f"\nfairseq-train failed with {flags}")

    steps = [
        (timestamp, json.loads(line[line.index("{") :])) for timestamp, line in log if '"update":' in line
    ]
    if workload.measures_validation:
        start_time = next(timestamp for timestamp, line in log if "begin validation" in line)
        seconds = next(timestamp for timestamp, line in log if '"valid_loss"' in line) - start_time
        token_count = corpus.validation_token_count
    else:
        warmup_line_count = warmup_count // log_interval
        start_time = steps[warmup_line_count - 1][0]
        seconds = steps[-1][0] - start_time
        token_count = sum(float(record["wpb"]) * log_interval for _, record in steps[warmup_line_count:])
    peak_bytes = int(log[-1][1]) * (1 if sys.platform == "darwin" else 1024)
    if use_gpu and steps:
        free_bytes = min(float(record["gb_free"]) for _, record in steps) * 2**30
        peak_bytes = torch.cuda.get_device_properties(0).total_memory - free_bytes
    warmup_seconds = start_time - next(timestamp for timestamp, line in log if "begin training" in line)
    return Measurement(token_count / seconds, seconds / update_count, peak_bytes / 1e9, warmup_seconds)


def measure_matmul_flops(dtype: torch.dtype, use_gpu: bool) -> float:
    """Return the peak FLOP/s of a feed-forward layer's matmul in `dtype`, on the GPU if `use_gpu`."""
    device, repeat_count = ("cuda", 200) if use_gpu else ("cpu", 3)
    inputs, weight = (torch.randn(size, 512, dtype=dtype, device=device) for size in (4096, 1024))
    durations = []
    for _ in range(20):
        start_time = time.perf_counter()
        for _ in range(repeat_count):
            result = apply_projection(inputs, weight)
        result[0, 0].item()
        durations.append((time.perf_counter() - start_time) / repeat_count)
    return 2 * 4096 * 1024 * 512 / min(durations)


def count_flops_per_target_token(flags: str, corpus: Corpus, workload: Workload) -> float:
    """Count the FLOPs of matmuls with weights, on non-padding tokens only.

    Args:
        flags: The system's flags, which determine the architecture and the criterion.
        corpus: Provides the vocabulary size and the ratio of source to target tokens.
        workload: Determines whether there is a backward pass.
    """
    projection_count = 2 if "rrm_cross_entropy" in flags else 1
    if "joint" in flags:
        hidden_size, layer_weights = 256, 4 * 256**2 + 2 * 256 * 1024
        source_weights, target_weights = 13 * layer_weights + 2 * hidden_size**2, 14 * layer_weights
    else:
        hidden_size, layer_weights = 512, 4 * 512**2 + 2 * 512 * 1024
        # Half of the cross-attention weights apply to source tokens, and half to target tokens.
        source_weights = target_weights = 6 * (layer_weights + 2 * hidden_size**2)
    weight_count = (
        source_weights * corpus.source_tokens_per_target_token
        + target_weights
        + projection_count * hidden_size * corpus.vocab_size
    )
    return weight_count * (2 if workload.measures_validation else 6)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--text", nargs=2, type=Path, metavar=("SOURCE", "TARGET"), help="tokenized text")
    parser.add_argument("--shape", choices=WORKLOADS, default="standard")
    parser.add_argument("--systems", nargs="+", choices={**CPU_SYSTEMS, **GPU_SYSTEMS}, help="default: all")
    parser.add_argument(
        "--updates", type=int, help="number of updates to time (default: 8, or 300 with --gpu)"
    )
    parser.add_argument("--gpu", action="store_true")
    args = parser.parse_args()
    if args.gpu and not torch.cuda.is_available():
        print("skipped: --gpu requires a CUDA device")
        return
    workload, systems = WORKLOADS[args.shape], GPU_SYSTEMS if args.gpu else CPU_SYSTEMS
    if not has_fast_bf16(torch.device("cuda" if args.gpu else "cpu")):
        systems = {name: flags for name, flags in systems.items() if "bf16" not in flags}
    update_count = args.updates or (300 if args.gpu else 8)
    pairs = read_pairs(*args.text) if args.text else generate_synthetic_pairs()
    half_dtype = torch.float16 if args.gpu else torch.bfloat16
    matmul_flops = {
        "16": measure_matmul_flops(half_dtype, args.gpu),
        "32": measure_matmul_flops(torch.float32, args.gpu),
    }

    rows, baseline = [], None
    with tempfile.TemporaryDirectory() as directory:
        pairs = concatenate_pairs(pairs, workload.min_target_length) if workload.min_target_length else pairs
        corpus = binarize_pairs(pairs, workload.vocab_size, Path(directory))
        for name, flags in systems.items():
            if args.systems and name not in args.systems:
                continue
            print(f"running {name}", file=sys.stderr)
            result = measure_training(flags, corpus, workload, update_count, args.gpu)
            baseline = result if name == "stock" else baseline
            flops = result.tokens_per_second * count_flops_per_target_token(flags, corpus, workload)
            peak_flops = matmul_flops["16" if "bf16" in flags or "fp16" in flags else "32"]
            row = {
                "system": name,
                "target tokens/s": f"{result.tokens_per_second:,.0f}",
                "speedup": baseline and f"{result.tokens_per_second / baseline.tokens_per_second:.2f}x",
                "peak GB": f"{result.peak_gigabytes:.2f}",
                "memory": baseline and f"{result.peak_gigabytes / baseline.peak_gigabytes:.0%}",
                "of peak FLOP/s": f"{flops / peak_flops:.0%}",
            }
            if args.gpu:
                row["warmup seconds"] = f"{result.warmup_seconds:.0f}"
                row["minutes for 85,000 updates"] = f"{85_000 * result.seconds_per_update / 60:.0f}"
            rows.append(row)

    hardware = torch.cuda.get_device_name() if args.gpu else f"{torch.get_num_threads()} CPU threads"
    print(f"{args.shape}, {'real' if args.text else 'synthetic'} text, {hardware}, torch {torch.__version__}")
    half_gflops, fp32_gflops = matmul_flops["16"] / 1e9, matmul_flops["32"] / 1e9
    print(f"peak matmul throughput: {half_gflops:,.0f} GFLOP/s in 16 bits, {fp32_gflops:,.0f} in fp32")
    print(tabulate(rows, headers="keys", tablefmt="github", disable_numparse=True))


if __name__ == "__main__":
    main()
