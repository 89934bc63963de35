#!/usr/bin/env bash
# shellcheck disable=SC2154  # the settings come from --size
# shellcheck source=examples/steps.sh
source "$(dirname "${BASH_SOURCE[0]}")/../steps.sh"

usage() {
    cat <<'END'
The ITF poster's experiment on your conversations: Seq2Seq, attention, MemN2N, MMI-antiLM and ITF.

usage: bash examples/dialogue/run.sh --data PATH [OPTION...] [-- FLAG...]

  --data PATH      a file or folder that `divgen prepare dialogue` reads
  --prepare WORDS  more flags for that command, such as "--valid-size 5000 --test-size 5000"
  --size NAME      paper (default; for millions of turns and a GPU), small (two CPU cores),
                   or your own copy of paper.sh
  --updates N      train each system this long, instead of what --size says
  --rows WHICH     all (default), or seq2seq to leave out attention and MemN2N
  --tokenize NAME  sacrebleu's tokeniser for the scores (default: 13a; for Japanese, ja-mecab)
  --stage NAME     run only prepare, baseline, sweep, train, decode or report
  --ranks N        train on N GPUs, each with its share of an update's tokens (default: 1)
  --launcher WORDS starts those ranks, such as srun (default: fairseq does, on this machine)
  --out DIR        where all results go (default: dialogue-out)
  -- FLAG...       more flags for every fairseq-train, such as --seed 2

Run it again to resume. Results of other settings are kept, and never reused.
END
}

data='' prepare='' size=paper updates='' rows=all tokenize=13a stage='' ranks=1 launcher='' out=dialogue-out
read_options "data prepare size updates rows tokenize stage ranks launcher out" "$@"
read_size "$EXAMPLES/dialogue" "$size"
only_stage "$stage" "prepare baseline sweep train decode report"
need_count --updates "${updates:=$default_updates}"
use_ranks "$ranks" "$launcher" "$tokens_an_update" tokens
[[ $rows =~ ^(all|seq2seq)$ ]] || fail "--rows must be all or seq2seq, but is '$rows'."
[[ -n $data ]] || fail "--data is missing: name a file or folder of conversations. See --help."
[[ -e $data ]] || fail "--data $data does not exist. Check the path."
data=$(absolute "$data")
read -ra preparing <<<"$prepare"
for index in "${!preparing[@]}"; do
    if [[ -f ${preparing[index]} ]]; then preparing[index]=$(absolute "${preparing[index]}"); fi
done

if [[ $tokenize == ja-mecab ]]; then set_up ja; else set_up; fi
enter "$out"

training=(
    --task divgen_dialogue "${model[@]}" --criterion itf_cross_entropy --compute-dtype auto
    --optimizer fused_adam --adam-betas '(0.9, 0.98)' --clip-norm 1 --no-epoch-checkpoints
    --distributed-world-size "$ranks" --max-tokens $((tokens_an_update / ranks))
)
words=(--tokenize "$tokenize" --lowercase)
shared_updates=$((updates * shared_percent / 100)) own_updates=$((updates - shared_updates))

# system ARCH LAMBDA: sets MODEL. Every lambda, 0 too, continues from the same shared updates.
system() {
    local start=()
    if ((shared_updates)); then
        train "$1-start" "$PREPARED" --arch "$1" "${training[@]}" --itf-lambda 0 --lr-scheduler fixed \
            --warmup-updates $((shared_updates / 20)) --max-update "$shared_updates" "${EXTRA[@]}"
        start=(--finetune-from-model "$TRAINED/checkpoint_last.pt")
    fi
    train "$1-lambda$2" "$PREPARED" --arch "$1" "${training[@]}" --itf-lambda "$2" "${start[@]}" \
        --lr-scheduler polynomial_decay --warmup-updates $((own_updates / 20)) \
        --total-num-update "$own_updates" --max-update "$own_updates" "${EXTRA[@]}"
    MODEL=$TRAINED/checkpoint_last.pt
}

# decode SPLIT "ARCH LAMBDA FLAG...": greedy and with the repetition suppressor, as in the poster.
decode() {
    local setting
    read -ra setting <<<"$2"
    system "${setting[@]:0:2}"
    generate "$PREPARED" "$MODEL" --gen-subset "$1" --task divgen_dialogue --compute-dtype auto --beam 1 \
        --repeat-suppressor 1 --max-len-b 60 --max-tokens 8000 --num-workers 0 --seed 1 "${setting[@]:2}"
}

names=() tried=()
declare -A setting_of

# row NAME "ARCH LAMBDA FLAG...": a line of the final table.
row() {
    names+=("$1")
    setting_of[$1]=$2
}

# sweep METHOD "LAMBDA FLAG..."...: decodes the validation set with each, and picks the most varied.
sweep() {
    local setting
    trials=()
    for setting in "${@:2}"; do
        decode valid "residual_lstm $setting"
        trials+=("$setting=$GENERATED")
        tried+=(--tried "$1" "lambda $setting" "$GENERATED")
    done
    pick "$1" dist-1
}

# pick NAME METRIC: adds the last sweep's best setting among those that lose no BLEU-2.
pick() {
    ((${#trials[@]})) || return 0
    choose "--highest $2 --within bleu-2=0.01" "baseline=$baseline" "${trials[@]}" "${words[@]}" \
        --ref "$PREPARED/text/valid.response" --metrics bleu-2 dist-1 length
    row "$1" "residual_lstm $CHOSEN"
}

begin prepare "pairs, subwords and binary data"
prepare dialogue "$data" --lowercase --vocab-size "$pieces" "${preparing[@]}"
[[ -s $PREPARED/text/test.response && -s $PREPARED/text/valid.response ]] ||
    fail "$data gives no test or no validation pairs. Draw some, as with --prepare '--test-size 1000'."
# A tokeniser that does not suit the text should stop us now, not after the training.
divgen score "$PREPARED/text/valid.response" --metrics length "${words[@]}" >/dev/null

begin baseline "Seq2Seq with plain cross-entropy"
row Seq2Seq "residual_lstm 0"
decode valid "${setting_of[Seq2Seq]}"
baseline=$GENERATED

begin sweep "each method's strength, on the validation set"
sweep ITF "${itf_lambdas[@]}"
pick "ITF for BLEU" bleu-2
row "ITF 0.4" "residual_lstm 0.4"
system residual_lstm 0.4
sweep MMI "${mmi_settings[@]/#/0 }"
pick "MMI for BLEU" bleu-2
sweep top-k "${top_ks[@]/#/0 --sampling --sampling-topk }"
sweep combined "${combinations[@]}"

begin train "the poster's other models"
if [[ $rows == all ]]; then
    system residual_lstm_attention 0
    row attention "residual_lstm_attention 0"
    system memn2n_lstm 0
    row MemN2N "memn2n_lstm 0"
fi

begin decode "the test set, once for each row"
results=()
for name in "${names[@]}"; do
    decode test "${setting_of[$name]}"
    results+=(--row "$name" "${setting_of[$name]/ /, lambda }" "$GENERATED")
done

begin report "scores, claims, the sweeps and sample replies"
page=$(keyed report "${results[@]}" "${tried[@]}" "$tokenize").html
run python "$EXAMPLES/dialogue/report.py" "$PREPARED" "${words[@]}" "${results[@]}" \
    --tried Seq2Seq "lambda 0" "$baseline" "${tried[@]}" --html "$page"
note "with the plot and more replies: $PWD/$page"
