name: Sync upstream

on:
  schedule:
    - cron: "17 5 * * 1"
  workflow_dispatch:

permissions:
  actions: write
  contents: write
  pull-requests: write

concurrency: sync

jobs:
  sync:
    runs-on: ubuntu-latest
    timeout-minutes: 15
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - name: Sync the pin, then the newest release, so that the summary compares the two
        run: |
          python scripts/sync.py >/dev/null
          python scripts/sync.py --source latest --update-pin >"$RUNNER_TEMP/summary.md"
      - name: Open a pull request
        env:
          GH_TOKEN: ${{ github.token }}
        run: |
          git diff --quiet -- upstream.toml && exit 0
          version=$(python -c 'import tomllib; print(tomllib.load(open("upstream.toml", "rb"))["pin"]["version"])')
          branch="sync/fla-core-$version"
          # A maintainer may have added to the branch, or closed its pull request: leave both as they are.
          existing=$(gh pr list --state all --head "$branch" --json number --jq '.[].number')
          [ -z "$existing" ] || exit 0
          git config user.name "github-actions[bot]"
          git config user.email "41898282+github-actions[bot]@users.noreply.github.com"
          git switch --create "$branch"
          git commit --message "Sync fla-core $version" -- upstream.toml
          git push --force origin "$branch"
          gh pr create --head "$branch" --title "Sync fla-core $version" --body-file "$RUNNER_TEMP/summary.md"
          # A pull request opened with this token starts no workflow by itself.
          gh workflow run test.yml --ref "$branch"
