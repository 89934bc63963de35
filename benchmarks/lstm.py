"""Time `fairseq-train` and `fairseq-generate` for the residual LSTMs and fairseq's `lstm` of the same size.

    python -m benchmarks.lstm --text DATA/text/train.context DATA/text/train.response

Without --text the corpus is synthetic. Run it on an idle machine.
"""

import argparse
import subprocess
import tempfile
from pathlib import Path

import torch
from tabulate import tabulate

from benchmarks.decoding import SCRIPTS_DIRECTORY, USER_DIR_FLAGS, time_fairseq_generate
from benchmarks.training import Workload, measure_training
from benchmarks.training_corpus import Corpus, binarize_pairs, generate_synthetic_pairs, read_pairs
from divgen_fairseq.adapters.checkpoints.export import export_checkpoint
from divgen_fairseq.adapters.options import has_fast_bf16

VOCAB_SIZE, RESPONSE_LENGTH = 8000, 15
USES_ATTENTION = {"residual_lstm": False, "residual_lstm_attention": True}
PRECISIONS = ("fp32", "bf16") if has_fast_bf16(torch.device("cpu")) else ("fp32",)


def build_training_flags(arch: str, hidden_size: int) -> tuple[str, str]:
    """Return the training flags of fairseq's comparable `lstm`, and those of the plugin's model.

    Args:
        arch: A key of `USES_ATTENTION`.
        hidden_size: The size of the embeddings and hidden states.
    """
    fairseq_flags = (
        f"--arch lstm --encoder-layers 4 --encoder-bidirectional --encoder-hidden-size {hidden_size // 2} "
        f"--encoder-embed-dim {hidden_size} --decoder-layers 4 --decoder-embed-dim {hidden_size} "
        f"--share-all-embeddings --decoder-out-embed-dim {hidden_size} "
        f"--decoder-attention {int(USES_ATTENTION[arch])} "
        "--criterion label_smoothed_cross_entropy --optimizer adam"
    )
    plugin_flags = f"--arch {arch} --decoder-embed-dim {hidden_size} "
    plugin_flags += "--criterion itf_cross_entropy --optimizer fused_adam"
    return fairseq_flags, plugin_flags


def measure_training_throughput(
    fairseq_flags: str, plugin_flags: str, corpus: Corpus, update_count: int
) -> list[float]:
    """Return target tokens per second for fairseq, then for the plugin in each of `PRECISIONS`.

    Args:
        fairseq_flags: The training flags of fairseq's model.
        plugin_flags: The training flags of the plugin's model.
        corpus: The training data.
        update_count: The number of updates to time.
    """
    systems = [fairseq_flags, *(f"{plugin_flags} --compute-dtype {precision}" for precision in PRECISIONS)]
    return [
        measure_training(flags, corpus, Workload(), update_count, use_gpu=False).tokens_per_second
        for flags in systems
    ]


def write_untrained_model(flags: list[str], corpus: Corpus, save_directory: Path) -> Path:
    """Write a checkpoint and return its path. The response length is fixed, so weights do not affect speed.

    Args:
        flags: The model's training flags.
        corpus: The data that defines the vocabulary.
        save_directory: The output directory.
    """
    single_update_flags = (
        "--cpu --lr 0 --batch-size 8 --max-update 1 --train-subset valid --disable-validation --num-workers 0"
    )
    command = [SCRIPTS_DIRECTORY / "fairseq-train", corpus.directory, *flags, *single_update_flags.split()]
    subprocess.run([*command, "--save-dir", save_directory], check=True, capture_output=True)
    return save_directory / "checkpoint_last.pt"


def measure_decoding_throughput(
    fairseq_checkpoint: Path, plugin_checkpoint: Path, corpus: Corpus, beam_size: int
) -> list[float]:
    """Return responses per second for fairseq, then for the plugin in each of `PRECISIONS`.

    Args:
        fairseq_checkpoint: An exported checkpoint of fairseq's model.
        plugin_checkpoint: A checkpoint of the plugin's model.
        corpus: The data whose validation split is decoded.
        beam_size: The beam size.
    """
    common_flags = f"--dataset-impl mmap --gen-subset valid --beam {beam_size} "
    common_flags += f"--min-len {RESPONSE_LENGTH} --max-len-b {RESPONSE_LENGTH}"
    systems = {"stock": ["--path", str(fairseq_checkpoint)]}
    for precision in PRECISIONS:
        task_flags = ["--task", "divgen_translation", "--compute-dtype", precision]
        systems[precision] = ["--path", str(plugin_checkpoint), *USER_DIR_FLAGS, *task_flags]
    timings = [
        time_fairseq_generate(name, corpus.directory, common_flags.split() + flags)
        for name, flags in systems.items()
    ]
    return [len(timing.hypotheses) / timing.search_seconds for timing in timings]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "--text", nargs=2, type=Path, metavar=("CONTEXTS", "RESPONSES"), help="tokenized text"
    )
    parser.add_argument("--width", dest="hidden_size", type=int, default=256)
    parser.add_argument("--models", nargs="+", choices=USES_ATTENTION, default=list(USES_ATTENTION))
    parser.add_argument("--updates", type=int, default=8, help="number of updates to time")
    parser.add_argument("--beams", nargs="*", type=int, default=[1, 5], help="beam sizes to time")
    args = parser.parse_args()

    rows = []
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        pairs = read_pairs(*args.text) if args.text else generate_synthetic_pairs()
        corpus = binarize_pairs(pairs, VOCAB_SIZE, directory)
        for arch in args.models:
            fairseq_flags, plugin_flags = build_training_flags(arch, args.hidden_size)
            training_rates = measure_training_throughput(fairseq_flags, plugin_flags, corpus, args.updates)
            rates_by_job = {"training, target tokens/s": training_rates}
            if args.beams:
                plugin_checkpoint = write_untrained_model(
                    plugin_flags.split() + USER_DIR_FLAGS, corpus, directory / arch
                )
                # Without the plugin, torch.load accepts only an exported checkpoint.
                fairseq_checkpoint = directory / "stock.pt"
                export_checkpoint(
                    write_untrained_model(fairseq_flags.split(), corpus, directory / f"stock-{arch}"),
                    fairseq_checkpoint,
                )
            for beam_size in args.beams:
                rates_by_job[f"beam {beam_size}, responses/s"] = measure_decoding_throughput(
                    fairseq_checkpoint, plugin_checkpoint, corpus, beam_size
                )
            for job, (fairseq_rate, *plugin_rates) in rates_by_job.items():
                plugin_cells = [f"{rate:,.0f} ({rate / fairseq_rate:.1f}x)" for rate in plugin_rates]
                rows.append([arch, job, f"{fairseq_rate:,.0f}", *plugin_cells])

    print(f"hidden size {args.hidden_size}, {torch.get_num_threads()} CPU threads, torch {torch.__version__}")
    headers = ["model", "job", "stock fp32", *(f"plugin {precision}" for precision in PRECISIONS)]
    print(tabulate(rows, headers, tablefmt="github", disable_numparse=True))


if __name__ == "__main__":
    main()
