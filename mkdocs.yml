site_name: polyaccel
site_dir: build/site
strict: true
use_directory_urls: false
theme:
  name: readthedocs
  highlightjs: false
hooks: [mk/site_pages.py]
validation:
  anchors: warn
  omitted_files: warn
markdown_extensions:
  - toc:
      permalink: true
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [., backends]
          options:
            heading_level: 3
            show_root_heading: true
            show_source: false
            show_bases: false
            merge_init_into_class: true
            docstring_options:
              warnings: false
nav:
  - index.md
  - Change the device:
      - redirect.md
      - compare.md
      - migrating.md
      - devices.md
      - placement.md
  - Train:
      - data.md
      - precision.md
      - distributed.md
      - launchers.md
      - sharding.md
      - offloading.md
  - Save and load:
      - checkpoints.md
      - storage.md
      - checkpoint-files.md
      - checkpoint-format.md
  - Recipes:
      - language-model.md
      - contrastive.md
      - ema.md
      - gan.md
      - from-accelerate.md
      - porting.md
  - Frameworks:
      - jax.md
      - keras.md
      - mindspore.md
  - Extend:
      - plugins.md
      - new-framework.md
      - conformance.md
  - Reference:
      - api.md
      - reference.md
      - environment.md
      - performance.md
      - changelog.md
      - architecture.md
      - contributing.md
