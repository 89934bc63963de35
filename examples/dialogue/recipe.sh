#!/usr/bin/env bash
# The ITF poster's comparison on your dialogues: a residual LSTM with cross-entropy, MMI-antiLM and ITF.
#
#   bash examples/dialogue/recipe.sh DIALOGUES...
#
# The sizes suit a CPU and some 75,000 pairs; paper.toml has those for a GPU. Run it again to resume. After
# changing the data or a flag, change `out` too.
set -euo pipefail
PATH=$(bash "$(dirname "$0")/../../scripts/sync_environment.sh"):$PATH
out=dialogue-recipe-out
plugin=$(divgen path)

[[ -d $out/data ]] || divgen prepare dialogue "$@" --lowercase --vocab-size 8000 --out $out/data
cd $out

for lambda in 0 0.4; do # At lambda 0, ITF is cross-entropy.
    fairseq-train data --user-dir "$plugin" --save-dir lambda$lambda --task divgen_dialogue \
        --arch residual_lstm --decoder-embed-dim 128 --dropout 0.1 --compute-dtype auto \
        --criterion itf_cross_entropy --itf-lambda $lambda \
        --optimizer fused_adam --adam-betas '(0.9, 0.98)' --clip-norm 1 --lr 7e-3 \
        --lr-scheduler polynomial_decay --warmup-updates 187 --total-num-update 3750 --max-update 3750 \
        --distributed-world-size 1 --max-tokens 2500 --no-epoch-checkpoints --num-workers 0
done

# decode RUN FLAG...: greedy and with the repetition suppressor, as in the poster.
decode() {
    fairseq-generate data --user-dir "$plugin" --path "$1/checkpoint_last.pt" --task divgen_dialogue \
        --compute-dtype fp32 --beam 1 --repeat-suppressor 1 --max-len-b 60 --max-tokens 8000 --num-workers 0 "${@:2}"
}
decode lambda0 >seq2seq.log
decode lambda0 --mmi-lambda 0.4 --mmi-steps 5 >mmi.log
decode lambda0.4 >itf.log

divgen compare seq2seq=seq2seq.log mmi=mmi.log itf=itf.log --ref data/text/test.response --dialogues data \
    --tokenize 13a --lowercase --metrics bleu-1 bleu-2 dist-1 dist-2 length --words 0 --html comparison.html
