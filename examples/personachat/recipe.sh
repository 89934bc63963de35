#!/usr/bin/env bash
# The RRM paper's dialogue experiment on PERSONA-CHAT: TransferTransfo without and with RRM, on one GPU.
#
#   bash examples/personachat/recipe.sh TRAIN --valid FILE --test FILE
#
# Run it again to resume. After changing the data or a flag, change `out` too.
set -euo pipefail
PATH=$(bash "$(dirname "$0")/../../scripts/sync_environment.sh" transformers):$PATH
out=personachat-recipe-out
plugin=$(divgen path)

[[ -d $out/data ]] ||
    divgen prepare personachat --pretrained openai-community/openai-gpt --distractors 19 "$@" --out $out/data
cd $out
python -c 'import torch; exit(0 if torch.cuda.is_available() else "error: torch finds no GPU to train on.")'
updates_per_epoch=$((($(wc -l <data/text/train.response) + 7) / 8))
updates=$((2 * updates_per_epoch))

# train_and_decode NAME FLAG...
train_and_decode() {
    fairseq-train data --user-dir "$plugin" --save-dir "$1" --task divgen_dialogue --arch transfertransfo \
        --optimizer fused_adam --lr 6.25e-5 --clip-norm 1 --adam-eps 1e-6 --seed 1 --compute-dtype auto \
        --lr-scheduler polynomial_decay --total-num-update $updates --max-update $updates \
        --distributed-world-size 1 --batch-size 8 --disable-validation --no-epoch-checkpoints --num-workers 0 "${@:2}"
    # The authors' search, which is deterministic.
    fairseq-generate data --user-dir "$plugin" --path "$1/checkpoint_last.pt" --task divgen_dialogue \
        --compute-dtype fp32 --beam 4 --rrm-search-topk 20 --temperature 0.7 --min-len 1 --max-len-b 19 \
        --lenpen 0.95 --lenpen-offset 5 --batch-size 32 --num-workers 0 >"$1/test.log"
    divgen perplexity data --path "$1/checkpoint_last.pt" --split test --compute-dtype fp32
}
train_and_decode baseline --criterion itf_cross_entropy --itf-lambda 0
train_and_decode rrm --criterion rrm_cross_entropy --rrm-source full --rrm-alpha 0.3

divgen compare baseline=baseline/test.log rrm=rrm/test.log --ref data/text/test.response --dialogues data \
    --lowercase --metrics f1 length repeat-{sentence,dialog}-{1..5} --words 0 --html comparison.html
