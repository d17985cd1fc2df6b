#!/usr/bin/env bash
# Installs what pip is given into a new environment, and uses it from an empty folder.
# Usage: [PYTHON=python3.12] scripts/check_install.sh dist/bertpre-*.whl
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

"${PYTHON:-python3}" -m venv "$scratch/venv"
"$scratch/venv/bin/pip" install --quiet --disable-pip-version-check --no-compile "$@"
mkdir "$scratch/empty"
cd "$scratch/empty"
bertpre="$scratch/venv/bin/bertpre"
"$bertpre" pretrain --input_file="$root/data_in/sample" --output_dir=run \
    --preset=toy --num_hidden_layers=1 --num_train_steps=10
"$bertpre" finetune --model=run --train_file="$root/examples/topics.csv" --output_dir=tuned \
    --num_train_steps=10
"$bertpre" predict --model=tuned --input_file="$root/examples/new.csv" --output_file=labelled.csv
grep --quiet probability_economy labelled.csv
ls {run,tuned}/{export/model.safetensors,report.html} "$scratch"/venv/lib/*/site-packages/bertpre/py.typed
