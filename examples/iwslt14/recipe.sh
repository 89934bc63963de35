#!/usr/bin/env bash
# The RRM paper's headline result on IWSLT14 German-English: a baseline and RRM, three seeds each, on one GPU.
#
#   bash examples/iwslt14/recipe.sh [de-en.tgz]
#
# It downloads the archive by default, and needs Java and 25 GB. Run it again to resume. After changing the
# archive or a flag, change `out` too.
set -euo pipefail
PATH=$(bash "$(dirname "$0")/../../scripts/sync_environment.sh" meteor):$PATH
out=iwslt14-recipe-out
plugin=$(divgen path)
command -v java >/dev/null || { echo "error: Meteor needs Java. Install it first." >&2 && exit 1; }

[[ -d $out/data ]] || divgen prepare iwslt14 "$@" --out $out/data
cd $out
exec 9>.lock # fairseq-train inherits the lock, and keeps it if this shell is killed.
flock --nonblock 9 || (($? > 1)) || { echo "error: another run is using $out. Stop it first." >&2 && exit 1; }
python -c 'import torch; exit(0 if torch.cuda.is_available() else "error: torch finds no GPU to train on.")'

# train_and_decode NAME FLAG...
train_and_decode() {
    fairseq-train data --user-dir "$plugin" --save-dir "$1" --arch local_joint_attention_iwslt_de_en \
        --optimizer fused_adam --adam-betas '(0.9, 0.98)' --adam-eps 1e-9 --weight-decay 1e-4 \
        --lr 1e-3 --lr-scheduler inverse_sqrt --warmup-updates 4000 --warmup-init-lr 1e-7 --max-update 85000 \
        --label-smoothing 0.1 --compute-dtype auto --distributed-world-size 1 --max-tokens 4000 \
        --keep-last-epochs 10 "${@:2}" | tee -a "$1.log"
    grep -qE '>= max_update|reached --max-update' "$1.log" || # fairseq succeeds at --stop-time-hours too.
        { echo "error: $1 stopped before its last update. Run again to resume." >&2 && exit 1; }
    divgen average "$1" --last 10 --include-final --out "$1/averaged.pt"
    fairseq-generate data --user-dir "$plugin" --path "$1/averaged.pt" --task divgen_translation \
        --compute-dtype fp32 --beam 5 --lenpen 1.7 --max-tokens 8000 --num-workers 0 >"$1/test.log"
    divgen score "$1/test.log" --ref data/text/test.en --metrics repeat bleu
}

for seed in 1 2 3; do
    train_and_decode baseline$seed --seed $seed --criterion itf_cross_entropy --itf-lambda 0
    train_and_decode rrm$seed --seed $seed --criterion rrm_cross_entropy --rrm-alpha 0.3 \
        --token-table-from baseline$seed/averaged.pt
done

divgen compare 'baseline=baseline*/test.log' 'rrm=rrm*/test.log' --paired-seeds --ref data/text/test.en \
    --metrics repeat bleu meteor --html comparison.html --json >comparison.json
python - <<'END'
import json
metrics = json.load(open("comparison.json", encoding="utf-8"))["metrics"]
for system, published in {"baseline": (1.244, 35.61, 35.76), "rrm": (1.229, 35.71, 35.77)}.items():
    for metric, value in zip(("repeat", "bleu", "meteor"), published):
        print(f"{system:9}{metric:7}{metrics[metric]['systems'][system]['mean']:7.3f}   published {value}")
END
echo "Intervals and examples: $PWD/comparison.html"
