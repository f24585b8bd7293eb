#!/usr/bin/env bash
# Install a wheel of this tree, and the last commit by its git URL, each into a fresh environment,
# and run the demo from each outside the checkout. It downloads the dependencies.
set -euo pipefail
root=$(cd "$(dirname "$0")/../.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
unset PYTHONPATH

install_and_run() {
  local folder=$work/$1
  "$folder/bin/python" -m pip install --quiet --constraint "$root/constraints.txt" "$2"
  mkdir "$folder/empty"
  cd "$folder/empty"
  "$folder/bin/kvfence" demo >demo.txt || { cat demo.txt; exit 1; }
  test -s kvfence-demo.html
  echo "$1: $("$folder/bin/kvfence" --version) ran the demo"
}

"${PYTHON:-python3}" -m venv "$work/wheel"
"${PYTHON:-python3}" -m venv "$work/git"
"$work/wheel/bin/python" -m pip wheel --quiet --no-deps --wheel-dir "$work/dist" "$root"
install_and_run wheel "$work"/dist/kvfence-*.whl
install_and_run git "git+file://$root"
