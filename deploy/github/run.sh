#!/usr/bin/env bash
# The step of action.yml that runs kvfence, whose path is $1. It records the exit status and
# succeeds, so that the findings are uploaded before the job fails.
set -euo pipefail

case "$COMMAND" in
  check | audit | judge | verify) ;;
  *)
    echo "::error::command must be check, audit, judge or verify"
    exit 2
    ;;
esac

words=("$COMMAND")
while read -r line; do
  if [[ -n "$line" ]]; then words+=("$line"); fi
done <<<"${ARGUMENTS//$'\r'/}"

# In a new folder, so that an earlier report is never taken for this one.
sarif="$(mktemp -d "$RUNNER_TEMP/kvfence.XXXXXX")/kvfence.sarif"
status=0
"$1" "${words[@]}" --format sarif --output "$sarif" </dev/null || status=$?

if [[ -s "$sarif" ]]; then
  "$(dirname "$1")/python" -I "$(dirname "$0")/drop_waived.py" "$sarif"
  echo "sarif-file=$sarif" >>"$GITHUB_OUTPUT"
else
  status=2 # as after --help or a crash: with no report, neither a pass nor a failure was shown
fi
echo "status=$status" >>"$GITHUB_OUTPUT"

case "$status" in
  0) ;;
  1) echo "::error::kvfence $COMMAND found a failure" ;;
  3) echo "::error::kvfence $COMMAND was inconclusive" ;;
  *) echo "::error::kvfence $COMMAND gave no result" ;;
esac
