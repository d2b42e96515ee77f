# Copy to .github/workflows/. Set IMAGE to where you pushed the image.
name: partition
on: [pull_request]

env:
  # Written here, since a fork's pull request gets neither the repository's variables nor its secrets.
  IMAGE: registry.example.com/partita:latest

jobs:
  partition:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v7
        with:
          lfs: true
      - name: Partition, and fail if the plan got worse
        run: >
          docker run --rm --user "$(id -u):$(id -g)" --volume "$PWD:/work" "$IMAGE"
          partition model.onnx --devices devices.yaml --out bundle
          --baseline baseline/plan.json --junit gates.xml --markdown gates.md
      - if: ${{ !cancelled() && hashFiles('gates.md') != '' }}
        run: cat gates.md >> "$GITHUB_STEP_SUMMARY"
      - if: ${{ !cancelled() }}
        uses: actions/upload-artifact@v7
        with:
          name: bundle
          path: bundle
