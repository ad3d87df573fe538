# Publishes the images, the binary archive and the chart for a tag such as v0.1.0. It needs the variable
# IMAGE_REPOSITORY. A registry other than GitHub's own also needs the secrets REGISTRY_USER and REGISTRY_PASSWORD.
name: release
on:
  push:
    tags: ["v*"]
permissions:
  contents: write
  packages: write
env:
  IMAGE_REPOSITORY: ${{ vars.IMAGE_REPOSITORY }}
jobs:
  release:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v4
      - name: Build the archive and the chart
        run: |
          # In the Dockerfile's build image, since the runner's glibc is newer than that of the engines' images.
          docker run --rm --volume "$PWD:/src" --volume "$(command -v helm):/usr/local/bin/helm:ro" --workdir /src \
            --env IMAGE_REPOSITORY --env CARGO_TARGET_DIR=/tmp/target rust:1.95-bookworm scripts/release dist
          test -f "dist/baton-${GITHUB_REF_NAME#v}.tgz" || { echo "the tag is not the version in Cargo.toml"; exit 1; }
      - name: Push the images
        env:
          REGISTRY_USER: ${{ secrets.REGISTRY_USER || github.actor }}
          REGISTRY_PASSWORD: ${{ secrets.REGISTRY_PASSWORD || github.token }}
        run: |
          image=${IMAGE_REPOSITORY:?set it in the settings of the repository}:${GITHUB_REF_NAME#v}
          docker login "${image%%/*}" --username "$REGISTRY_USER" --password-stdin <<<"$REGISTRY_PASSWORD"
          docker build --push --tag "$image" .
          docker build --push --tag "$image-cuda" --target cuda .
      - name: Publish the release
        env:
          GH_TOKEN: ${{ github.token }}
        run: gh release create "$GITHUB_REF_NAME" --generate-notes dist/*
