#!/usr/bin/env bash
# shellcheck source=examples/steps.sh
source "$(dirname "${BASH_SOURCE[0]}")/steps.sh"

usage() {
    cat <<'END'
Train a baseline, ITF and RRM with the same budget, decode the test set, and compare them.

usage: bash examples/quickstart.sh [--data DIR --src LANG --tgt LANG] [OPTION...] [-- FLAG...]

  --data DIR       holds train, valid and test .LANG files, gzipped or not (default: a synthetic corpus)
  --src, --tgt     the two file endings, such as de and en
  --out DIR        where all results go (default: quickstart-out)
  --epochs N       for each system (default: 3, or 6 with --data)
  --only itf|rrm   train just this one beside the baseline
  --pairs N        size of the synthetic corpus (default: 6000)
  --tokenize NAME  sacrebleu's tokeniser for the scores (default: 13a)
  -- FLAG...       more flags for every fairseq-train, such as --seed 2

Run it again to resume. Results of other settings are kept, and never reused.
END
}

data='' src='' tgt='' out=quickstart-out epochs='' only='' pairs='' tokenize=13a
read_options "data src tgt out epochs only pairs tokenize" "$@"
[[ $only =~ ^(itf|rrm)?$ ]] || fail "--only must be itf or rrm, but is '$only'."

if [[ -n $data ]]; then
    [[ -n $src && -n $tgt ]] || fail "--data needs --src and --tgt, such as --src de --tgt en."
    [[ -z $pairs ]] || fail "--pairs sizes the synthetic corpus, so it cannot go with --data."
    [[ -f $data/test.$src || -f $data/test.$src.gz ]] ||
        fail "$data/test.$src is missing. --data must hold train, valid and test files for $src and $tgt."
    corpus=$data data=$(absolute "$data")
    need_count --epochs "${epochs:=6}"
    layers=3 width=256 pieces=8000 rate=0.0015 warmup=400 dropout=0.1
else
    [[ -z $src$tgt ]] || fail "--src and --tgt need --data."
    need_count --pairs "${pairs:=6000}"
    corpus="a synthetic corpus" src=src tgt=tgt
    need_count --epochs "${epochs:=3}"
    layers=2 width=64 pieces=400 rate=0.005 warmup=100 dropout=0
    export OMP_NUM_THREADS=${OMP_NUM_THREADS:-1} # so small a model gains nothing from more
fi

set_up ''
enter "$out"
# A tokeniser that is misspelt or not installed should stop us now, not after the training.
echo word | divgen score - --metrics length --tokenize "$tokenize" >/dev/null

heading "Learn sentencepiece on $corpus, and binarise"
if [[ -z $data ]]; then
    data=./synthetic
    run python "$EXAMPLES/synthetic_corpus.py" "$data" --pairs "$pairs"
fi
prepare parallel "$data" --src "$src" --tgt "$tgt" --vocab-size "$pieces"

training=(
    --arch rrm_transformer --share-all-embeddings --dropout "$dropout"
    --encoder-layers "$layers" --encoder-embed-dim "$width" --encoder-ffn-embed-dim $((2 * width))
    --decoder-layers "$layers" --decoder-embed-dim "$width" --decoder-ffn-embed-dim $((2 * width))
    --encoder-attention-heads 4 --decoder-attention-heads 4
    --encoder-normalize-before --decoder-normalize-before
    --optimizer fused_adam --adam-betas '(0.9, 0.98)' --compute-dtype auto --label-smoothing 0.1
    --lr "$rate" --lr-scheduler inverse_sqrt --warmup-updates "$warmup"
    --max-tokens 1024 --max-epoch "$epochs" --no-epoch-checkpoints --num-workers 0 --log-interval 200
    --distributed-world-size 1 # or each further GPU would mean larger and fewer updates
)
decoding=(
    --task divgen_translation --compute-dtype auto --beam 5 --max-len-a 2 --max-len-b 10
    --post-process sentencepiece --max-tokens 4096 --num-workers 0
)

systems=()
# system NAME FLAG...
system() {
    heading "Train and decode: $1"
    train "$1" "$PREPARED" "${training[@]}" "${@:2}" "${EXTRA[@]}"
    generate "$PREPARED" "$TRAINED/checkpoint_best.pt" "${decoding[@]}"
    systems+=("$1=$GENERATED")
}
system baseline --criterion itf_cross_entropy --itf-lambda 0
[[ $only == rrm ]] || system itf --criterion itf_cross_entropy --itf-lambda 0.4
[[ $only == itf ]] || system rrm --criterion rrm_cross_entropy --rrm-alpha 0.3

heading "Compare on the test set of $corpus"
compare comparison "${systems[@]}" --ref "$PREPARED/text/test.$tgt" --source "$PREPARED/subwords/test.$src" \
    --metrics bleu repeat dist-1 dist-2 length --tokenize "$tokenize"
echo
if [[ $data == ./synthetic ]]; then
    echo "The corpus is synthetic: this shows that all works, not which method is better. Try --data."
fi
echo "Each system has one seed, and another seed may reverse a small difference."
sed '/^Differences/,$d' "$COMPARED" | cat -s
