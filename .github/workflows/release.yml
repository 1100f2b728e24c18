# A tag such as v0.1.0 pushes the images to the registry of the repository's owner, and attaches
# all of `cargo xtask dist` to a release.
name: Release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

jobs:
  check:
    uses: ./.github/workflows/ci.yml

  release:
    needs: check
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    permissions:
      contents: write
      packages: write
    env:
      GH_TOKEN: ${{ github.token }}
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: mamba-org/setup-micromamba@v2
      - run: rustup toolchain install 1.95.0 --profile minimal --component clippy,rustfmt && rustup default 1.95.0
      - name: Check that the tag is the version
        run: grep --fixed-strings --line-regexp "version = \"${GITHUB_REF_NAME#v}\"" Cargo.toml
      - name: Build
        run: |
          registry=ghcr.io/${GITHUB_REPOSITORY,,}
          echo "REGISTRY=$registry" >>"$GITHUB_ENV"
          cargo xtask dist --registry "$registry"
      - name: Run the scenarios on the binaries that ship
        run: .ci/run e2e --provider kind --release
      - name: Push the images
        run: |
          skopeo login --username "$GITHUB_ACTOR" --password-stdin "${REGISTRY%%/*}" <<<"$GH_TOKEN"
          version=${GITHUB_REF_NAME#v}
          for archive in target/dist/*.oci.tar; do
            operator=$(basename "$archive" "-$version-amd64.oci.tar")
            skopeo copy "oci-archive:$archive" "docker://$REGISTRY/$operator:$version"
          done
      - name: Publish
        run: gh release create "$GITHUB_REF_NAME" --verify-tag --generate-notes target/dist/*
