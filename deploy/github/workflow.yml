# Copy to .github/workflows/ in the repository that holds your manifests. Set the variables
# KVFENCE_REPOSITORY (OWNER/NAME), KVFENCE_COMMIT and STAGING_URL, and the secrets KEY_A and KEY_B.
name: Cache isolation
on:
  pull_request:
  push:
    branches: [main]
  schedule:
    - cron: "17 3 * * *"

permissions:
  contents: read
  actions: read # the upload needs it in a private repository
  security-events: write

jobs:
  kvfence:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/checkout@v5
        with:
          repository: ${{ vars.KVFENCE_REPOSITORY }}
          ref: ${{ vars.KVFENCE_COMMIT }}
          path: .kvfence
          persist-credentials: false
      - name: Check the manifests
        if: github.event_name != 'schedule'
        uses: ./.kvfence
        with:
          category: kvfence-check
          arguments: |
            manifests/
            --fail-on=high
      - name: Audit staging
        if: github.event_name == 'schedule'
        uses: ./.kvfence
        env:
          KEY_A: ${{ secrets.KEY_A }}
          KEY_B: ${{ secrets.KEY_B }}
        with:
          command: audit
          category: kvfence-audit
          arguments: |
            ${{ vars.STAGING_URL }}
            --key-env=KEY_A
            --key-env=KEY_B
