#!/usr/bin/env bash
# shellcheck disable=SC2154  # the settings come from --size
# shellcheck source=examples/steps.sh
source "$(dirname "${BASH_SOURCE[0]}")/../steps.sh"

usage() {
    cat <<'END'
The RRM paper's Tables 4 to 7 on PERSONA-CHAT, with other remedies for repetition beside RRM.

usage: bash examples/personachat/run.sh --data FILE (--held-out FILE | --valid FILE --test FILE) [OPTION...]

  --data FILE        training dialogues: ParlAI's text format, Hugging Face's JSON or XPersona's
  --held-out FILE    other dialogues, to divide into a validation and a test set; for
                     personachat_self_original.json, which has both train and valid, name it again
  --valid FILE, --test FILE
                     or those two sets themselves
  --size NAME        paper (default; needs a GPU), small (one CPU core), or your own copy of paper.sh
  --pretrained NAME  a hub id or a folder (default: openai-gpt for paper, distilgpt2 for small)
  --stage NAME       run only prepare, baseline, sweep, train, decode or report
  --ranks N          train on N GPUs, each with its share of an update's turns (default: 1)
  --launcher WORDS   starts those ranks, such as srun (default: fairseq does, on this machine)
  --out DIR          where all results go (default: personachat-out)
  -- FLAG...         more flags for every fairseq-train

Run it again to resume. Results of other settings are kept, and never reused.
END
}

data='' held_out='' valid='' test='' size=paper pretrained='' stage='' ranks=1 launcher='' out=personachat-out
read_options "data held-out valid test size pretrained stage ranks launcher out" "$@"
read_size "$EXAMPLES/personachat" "$size"
only_stage "$stage" "prepare baseline sweep train decode report"
use_ranks "$ranks" "$launcher" "$turns_an_update" turns
[[ -n $data ]] || fail "--data is missing: name a file of training dialogues. See --help."
[[ -n $held_out && -z $valid$test || -z $held_out && -n $valid && -n $test ]] ||
    fail "give either --held-out, or both --valid and --test. See --help."
for file in "$data" "$held_out" "$valid" "$test"; do
    [[ -z $file || -f $file ]] || fail "$file is no file. Check the path."
done
splits=("$(absolute "$data")")
if [[ -n $held_out ]]; then
    splits+=(--held-out "$(absolute "$held_out")" --valid-size "$valid_dialogues")
else
    splits+=(--valid "$(absolute "$valid")" --test "$(absolute "$test")")
fi
[[ ! -d ${pretrained:=$default_pretrained} ]] || pretrained=$(absolute "$pretrained")

set_up transformers
enter "$out"

# system "SOURCE ALPHA" SEED: sets MODEL. The baseline, "none 0", is alpha 0 without the idle head.
system() {
    local source=${1% *} alpha=${1#* } name=baseline loss=(--criterion itf_cross_entropy --itf-lambda 0)
    if [[ $source != none ]]; then
        name=$source-$alpha loss=(--criterion rrm_cross_entropy --rrm-source "$source" --rrm-alpha "$alpha")
    fi
    train "$name-seed$2" "$PREPARED" --task divgen_dialogue --arch transfertransfo "${loss[@]}" --seed "$2" \
        --optimizer fused_adam "${optimizer[@]}" --lr-scheduler polynomial_decay --total-num-update "$updates" \
        --max-update "$updates" --distributed-world-size "$ranks" --batch-size $((turns_an_update / ranks)) \
        --compute-dtype auto --num-workers 0 --disable-validation --no-epoch-checkpoints \
        --save-interval-updates $((updates / 4 + 1)) "${EXTRA[@]}"
    rm -f "$TRAINED"/checkpoint_*_*.pt # gigabytes each, and only for resuming
    MODEL=$TRAINED/checkpoint_last.pt
}

declare -A search_of=([beam]="${beam[*]}" [no-history]="${beam[*]} --history-turns 0" [greedy]="--beam 1")

# decode SPLIT SYSTEM SEED DECODING ["FLAGS"]
decode() {
    local flags
    read -ra flags <<<"${search_of[$4]} ${5:-}"
    system "$2" "$3"
    generate "$PREPARED" "$MODEL" --gen-subset "$1" --task divgen_dialogue --compute-dtype auto --seed "$3" \
        --min-len 1 --max-len-b 20 --lenpen 0.95 --lenpen-offset 5 --batch-size 32 --num-workers 0 "${flags[@]}"
}

# measure SYSTEM SEED DECODING: sets MEASURED to the test set's perplexities and Hits@1.
measure() {
    local flags=(--split test --compute-dtype auto --json)
    [[ $3 != no-history ]] || flags+=(--history-turns 0)
    system "$1" "$2"
    MEASURED=$(keyed "$TRAINED/perplexity" "${flags[@]}").json
    if [[ ! -f $MEASURED ]]; then
        need_turn
        run divgen perplexity "$PREPARED" --path "$MODEL" "${flags[@]}" >"$MEASURED.partial"
        mv "$MEASURED.partial" "$MEASURED"
    fi
}

# scored_on SPLIT: sets `scoring` to its flags for divgen compare, and `people` to its true replies as a system.
scored_on() {
    people=people=$PREPARED/text/$1.response
    scoring=(--ref "$PREPARED/text/$1.response" --dialogues "$PREPARED/$1.dialogue-ids" --lowercase)
}
every_metric=(--metrics f1 length repeat-{sentence,dialog}-{1..5} --words 0 --json)

# tune_length "FLAGS": sets CHOSEN to the place in `lengths` where the baseline has its best F1 under FLAGS.
tune_length() {
    local length trials=()
    CHOSEN=0
    ((${#lengths[@]} > 1)) || return 0
    for length in "${lengths[@]}"; do
        decode valid "$baseline" "${seeds[0]}" beam "$1 $length"
        trials+=("${#trials[@]}=$GENERATED")
    done
    choose "--highest f1" "${trials[@]}" "${scoring[@]}" --metrics f1 length
}

begin prepare "the pretrained model's subwords, and binary data"
prepare personachat "${splits[@]}" --pretrained "$pretrained" --distractors "$distractors"
turns=$(wc -l <"$PREPARED/text/train.response")
updates_an_epoch=$(((turns + turns_an_update - 1) / turns_an_update))
updates=$((updates_an_epoch * epochs))
baseline="none 0"

begin baseline "the language and next-utterance losses alone"
decode valid "$baseline" "${seeds[0]}" beam

begin sweep "alpha for each source and decoding, by validation sentence Repeat-1"
scored_on valid
declare -A chosen # by "DECODING SOURCE", a system
for source in "${sources[@]}"; do
    for decoding in "${decodings[@]}"; do
        trials=() CHOSEN=${alphas[0]}
        if ((${#alphas[@]} > 1)); then
            for alpha in "${alphas[@]}"; do
                decode valid "$source $alpha" "${seeds[0]}" "$decoding"
                trials+=("$alpha=$GENERATED")
            done
            choose "--lowest repeat-sentence-1" "${trials[@]}" "${scoring[@]}" --metrics repeat-sentence-1 f1 length
        fi
        chosen[$decoding $source]="$source $CHOSEN"
    done
done

heading "A length for the baseline and for each remedy alone, by validation F1"
tune_length ''
tuned=("tuned-baseline:${lengths[CHOSEN]}")
decode valid "$baseline" "${seeds[0]}" beam "${lengths[CHOSEN]}"
on_validation=("tuned-baseline=$GENERATED")
near_lengths=("${lengths[@]:CHOSEN:2}") # the next one too, since costs shorten replies
for remedy in "${remedies[@]}"; do
    tune_length "${remedy#*:}"
    tuned+=("$remedy ${lengths[CHOSEN]}")
done

heading "The best combination: the highest F1 among those that repeat no more than people do"
combined=()
for model in "$baseline" "${chosen[beam ${sources[0]}]}"; do
    for rules in "${combinations[@]}"; do
        for length in "${near_lengths[@]}"; do
            decode valid "$model" "${seeds[0]}" beam "$rules $length"
            on_validation+=("${#combined[@]}=$GENERATED")
            combined+=("$model:$rules $length")
        done
    done
done
compare combinations "${on_validation[@]}" "$people" "${scoring[@]}" "${every_metric[@]}"
number=$(python "$EXAMPLES/personachat/target.py" "$COMPARED" "${combined[@]}")
best=${combined[number]}

begin train "the other seeds"
for seed in "${seeds[@]}"; do
    for model in "$baseline" "${chosen[@]}"; do system "$model" "$seed"; done
done

begin decode "the test set, once for each row"
declare -A rows # by table, NAME=LOGS on a line each
measurements=()
# row TABLE NAME SYSTEM DECODING ["FLAGS"]
row() {
    local seed logs=''
    for seed in "${seeds[@]}"; do
        decode test "$3" "$seed" "${@:4}"
        logs+=,$GENERATED
        if [[ $1 != remedies && $4 != greedy ]]; then # no search changes a perplexity
            measure "$3" "$seed" "$4"
            measurements+=(--measured "$1" "$2" "$MEASURED")
        fi
    done
    rows[$1]+=$2=${logs#,}$'\n'
}
for decoding in "${decodings[@]}"; do
    row "$decoding" baseline "$baseline" "$decoding"
    for source in "${sources[@]}"; do
        row "$decoding" "rrm-${chosen[$decoding $source]/ /-}" "${chosen[$decoding $source]}" "$decoding"
    done
done
for remedy in "${tuned[@]}"; do row remedies "${remedy%%:*}" "$baseline" beam "${remedy#*:}"; done
row remedies best "${best%%:*}" beam "${best#*:}"

begin report "Tables 4 to 7"
scored_on test
scoring+=("${every_metric[@]}")
compare people "${rows[beam]%%$'\n'*}" "$people" "${scoring[@]}"
tables=(--people "$COMPARED")
scoring+=(--paired-seeds)
for decoding in "${decodings[@]}"; do
    mapfile -t systems < <(printf %s "${rows[$decoding]}")
    compare "$decoding" "${systems[@]}" "${scoring[@]}"
    tables+=(--decoding "$decoding" "${search_of[$decoding]}" "$COMPARED")
done
mapfile -t systems < <(printf %s "${rows[remedies]}")
compare best "${systems[0]}" "${systems[-1]}" "${scoring[@]}"
tables+=(--best "$best" "$COMPARED")
compare remedies "${systems[@]}" "${scoring[@]}"
python "$EXAMPLES/personachat/tables.py" "${tables[@]}" --remedies "$COMPARED" --tuned "${tuned[@]}" \
    "${measurements[@]}"
