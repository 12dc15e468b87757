#!/usr/bin/env bash
# Runs the study, and writes its tables and report to results/study. Pass `gpu` for the GPU size.
# Stop it at any time; it goes on where it was.
set -euo pipefail
cd "$(dirname "$0")/../.."

case "${1:-cpu}" in
  cpu) size="" settings=("seeds=[0,1,2]" train.threads=1) ;;
  gpu) size="-gpu" settings=("seeds=[0,1,2]") ;;
  *) echo "usage: run.sh [cpu|gpu]" >&2 && exit 2 ;;
esac
out="results/study$size"

run() {
  local name=$1
  shift
  optlab run "$@" --out "$out/$name"
  optlab report "$out/$name" -o "$out/$name.csv"
}

for name in language vision; do
  run "$name" "bench/study/$name$size.yaml"
done
for name in precision memory compile; do
  run "$name" "$name$size" "${settings[@]}"
done
optlab report "$out"/{language,vision,precision,memory,compile} -o "$out/report.html"

if [ -z "$size" ]; then
  run finalists bench/study/finalists.yaml
fi
