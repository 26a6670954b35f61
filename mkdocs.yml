site_name: dci-lightning
# Links then also work when the site is opened from the file system.
use_directory_urls: false
exclude_docs: |
  /hooks.py
  __pycache__/
hooks: [docs/hooks.py]
watch: [README.md, CHANGELOG.md]

theme:
  name: readthedocs
  highlightjs: false
  navigation_depth: 2

nav:
  - Overview: index.md
  - Data:
      - data.md
      - images.md
      - several_images.md
  - Training:
      - runs.md
      - encoders.md
      - generative.md
      - confounding.md
      - study.md
  - Using a model:
      - evaluation.md
      - audit.md
      - asking.md
      - export.md
      - multi_site.md
  - Programming:
      - python.md
      - extending.md
  - Background:
      - method.md
      - results.md
      - performance.md
      - changelog.md
  - API reference:
      - reference/settings.md
      - reference/datamodules.md
      - reference/tables.md
      - reference/images.md
      - reference/module.md
      - reference/inference.md
      - reference/models.md
      - reference/estimators.md

# With --strict, each warning fails the build.
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_if_no_docstring: true
            show_root_full_path: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false

markdown_extensions:
  - pymdownx.arithmatex:
      generic: true
  - pymdownx.highlight:
      noclasses: true
  # GitHub's syntax for formulas and diagrams.
  - pymdownx.superfences:
      custom_fences:
        - name: math
          class: arithmatex
          format: !!python/object/apply:pymdownx.arithmatex.arithmatex_fenced_format {kwds: {mode: generic}}
        - name: mermaid
          class: mermaid
          format: !!python/name:pymdownx.superfences.fence_div_format

extra_css: [assets/site.css]
extra_javascript: [assets/render.js]
