#!/usr/bin/env bash
# The commands behind the shipped weights and calibrations: train.sh DATA TABLES OUT. Run it again to resume.
set -euo pipefail
shopt -s extglob
images=$1 tables=$2 out=$3 recipes=$(dirname "$0")
shipped=$recipes/../bundles own=$out/bundles

# train BUNDLE SEED EPOCHS LEARNING_RATE DECAY_SHARE [OPTION...] uses the data in $prepared and the bundles in $root.
# Seed 0 starts from scratch, and each later one from the last weights of the seed before.
train() {
  local bundle=$1 seed=$2 configs=$root/$1/configs start=(--from_scratch true)
  local files="'$configs/train.json'${overlay:+,'$configs/$overlay'}"
  if ((seed)); then start=(--weights "$out/$bundle/$((seed - 1))/last.pt"); fi
  python -m monai.bundle run --config_file "[$files]" --dataset_dir "$prepared" --output_dir "$out/$bundle/$seed" \
    --seed "$seed" --epochs "$3" --learning_rate "$4" --schedule::decay_share "$5" "${start[@]}" "${@:6}"
}

# adopt BUNDLE SEED takes that round's last weights.
adopt() {
  cp "$out/$1/$2/last.pt" "$out/$1/$2/model.pt"
  nodule-cad adopt "$out/$1/$2" --into "$own" --data "$out/readers"
}

listed=(--partial --split "$recipes/split.csv" --annotations "$tables/luna16/annotations.csv")
nodules=(
  "$images"/{crops,scans,unread} "${listed[@]}" --crops "$recipes/crops.csv" --annotations "$recipes/unread_tumours.csv"
  --excluded "$tables/luna16/annotations_excluded.csv"
  --excluded "$recipes/masses_ignored.csv" --excluded "$recipes/unread_ignored.csv"
)
nodule-cad prepare "${nodules[@]}" -o "$out/masks"
nodule-cad prepare "${nodules[@]}" -o "$out/readers" --readers "$images/outlines"

prepared=$out/masks root=$shipped overlay=
train lung_parenchyma_segmentation 0 8 0.003 0.6
train lung_parenchyma_segmentation 1 12 0.002 0.9
train lung_parenchyma_segmentation 2 14 0.0015 0.9
train lung_parenchyma_segmentation 3 8 0.001 0.9
train lung_parenchyma_segmentation 4 40 0.0015 0.9
adopt lung_parenchyma_segmentation 4

train nodule_3d_detection 0 24 0.003 0.2
train nodule_3d_detection 1 96 0.0025 0.8 --task::proposal_share 0
adopt nodule_3d_detection 1

train nodule_candidate_segmentation 0 12 0.003 0.2
train nodule_candidate_segmentation 1 14 0.002 0.9
adopt nodule_candidate_segmentation 1

# The determiner learns from the false positives of the networks beside it.
root=$own
train nodule_determiner_segmentation 0 24 0.003 0.8
train nodule_determiner_segmentation 1 16 0.0015 0.9

prepared=$out/readers overlay=steady.json
train nodule_determiner_segmentation 2 26 0.0015 0.9 --val_interval 6
adopt nodule_determiner_segmentation 2
python "$recipes/../benchmarks/fit_outlines.py" "$images" "$tables" --bundles "$own"

# LIDC-IDRI-0009 and 0010 are left out, since they test the lobes.
python "$recipes/label_lobes.py" "$out/readers" "$out/lobe-labels"
nodule-cad prepare "$images"/scans/!(*-0009|*-0010) "$images/unread" "${listed[@]}" --lobe-masks "$out/lobe-labels" -o "$out/lobes"
prepared=$out/lobes root=$shipped overlay=
train lung_lobe_segmentation 0 30 0.004 0.7 --val_interval 3 --validation_steps 8
adopt lung_lobe_segmentation 0
