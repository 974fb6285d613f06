name: Sync upstream

on:
  schedule:
    - cron: "17 5 * * 1"
  workflow_dispatch:
    inputs:
      follow:
        description: What of upstream's to take. The weekly run goes by the repository's variable SYNC_FOLLOWS.
        type: choice
        options: [releases, main]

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
      - name: Sync the pin, then the newest upstream, so that the summary compares the two
        env:
          FOLLOW: ${{ inputs.follow || vars.SYNC_FOLLOWS || 'releases' }}
        run: |
          case "$FOLLOW" in
            releases) source=latest ;;
            main) source=git+https://github.com/fla-org/flash-linear-attention@main ;;
            *) echo "error: SYNC_FOLLOWS must be releases or main" >&2; exit 2 ;;
          esac
          pip install --quiet pydantic
          python scripts/sync.py >/dev/null
          python scripts/sync.py --source "$source" --update-pin >"$RUNNER_TEMP/summary.md"
      - name: Open a pull request
        env:
          GH_TOKEN: ${{ github.token }}
        run: |
          git diff --quiet -- upstream.toml && exit 0
          # Many commits of main share a version, so a commit's first digits go after it.
          version=$(python -c 'import tomllib; pin = tomllib.load(open("upstream.toml", "rb"))["pin"]
          print(pin["version"] + ("-" + pin["git"].rpartition("@")[2][:10] if "git" in pin else ""))')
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
