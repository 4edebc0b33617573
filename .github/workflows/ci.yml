name: CI
on: [push, pull_request]
permissions:
  contents: read
jobs:
  ci:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          # The last version is the default. tf.Transform's tests need 3.13.
          python-version: |
            3.13
            3.14
      - uses: actions/setup-java@v5
        with:
          distribution: temurin
          java-version: 25
      - uses: actions/setup-go@v6
        with:
          go-version: "1.27"
          cache: false
      - run: bash .ci/run
