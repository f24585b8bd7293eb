name: kvfence
description: Check or audit KV cache isolation, upload the findings as SARIF, and keep the exit status
inputs:
  command:
    description: check, audit, judge or verify
    default: check
  arguments:
    description: The command's arguments, one a line. No shell reads them, so use no quotes
    default: ""
  upload:
    description: Set to false to keep the SARIF file from code scanning
    default: "true"
  category:
    description: Tells this step's findings from those of other kvfence steps
    default: kvfence
outputs:
  status:
    description: 0 clean, 1 failed, 2 could not run, 3 inconclusive
    value: ${{ steps.run.outputs.status }}
  sarif-file:
    description: The report's path, if one was written
    value: ${{ steps.run.outputs.sarif-file }}
runs:
  using: composite
  # No script holds an expression: its text would be run as shell code.
  steps:
    - id: python
      uses: actions/setup-python@v6
      with:
        python-version: "3.11"
        update-environment: false
    - name: Install kvfence
      shell: bash
      env:
        PYTHON: ${{ steps.python.outputs.python-path }}
      run: |
        "$PYTHON" -m venv "$RUNNER_TEMP/kvfence"
        cd "$GITHUB_ACTION_PATH"
        "$RUNNER_TEMP/kvfence/bin/pip" install --quiet --constraint constraints.txt '.[verify]'
    - id: run
      name: Run kvfence
      shell: bash
      env:
        COMMAND: ${{ inputs.command }}
        ARGUMENTS: ${{ inputs.arguments }}
      run: bash "$GITHUB_ACTION_PATH/deploy/github/run.sh" "$RUNNER_TEMP/kvfence/bin/kvfence"
    - name: Upload the findings
      if: inputs.upload != 'false' && steps.run.outputs.sarif-file != ''
      uses: github/codeql-action/upload-sarif@v4
      with:
        sarif_file: ${{ steps.run.outputs.sarif-file }}
        category: ${{ inputs.category }}
    - name: Exit as kvfence did
      shell: bash
      env:
        STATUS: ${{ steps.run.outputs.status }}
      run: exit "${STATUS:-2}"
